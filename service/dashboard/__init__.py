"""The web pages, and the same report as one file. `routes.mount` adds the pages to the API's app."""

from halfcheck.service.dashboard.rendering import render_html

__all__ = ["render_html"]
