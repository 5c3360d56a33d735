"""Fills the templates. Everything is escaped, because names in a model are anyone's text."""

from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halfcheck.service.audit.report import Report, figures
from halfcheck.service.dashboard import assets, formatting
from halfcheck.service.dashboard.views.diagram import lay_out
from halfcheck.service.dashboard.views.findings import group_by_cause
from halfcheck.service.dashboard.views.runs import fallback_groups, placed_runs, run_rows
from halfcheck.service.dashboard.views.tensors import browser_data


def render_html(report: Report) -> str:
    """The report as one page that holds all it needs and makes no request."""
    return render("report/page.html", report=report, audit=None, offline=True)


def render(template: str, *, offline: bool = False, **context: Any) -> str:
    return _environment().get_template(template).render(offline=offline, **context)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        number=formatting.number,
        in_words=formatting.in_words,
        percent=formatting.percent,
        code_spans=formatting.code_spans,
        counted=figures.count,
        device=formatting.device,
        label=formatting.label,
        shape=formatting.shape,
        tail=formatting.tail,
        path_segment=lambda text: quote(text, safe=""),
    )
    environment.globals.update(
        assets=assets,
        browser_data=browser_data,
        fallback_groups=fallback_groups,
        group_by_cause=group_by_cause,
        lay_out=lay_out,
        placed_runs=placed_runs,
        run_rows=run_rows,
    )
    return environment
