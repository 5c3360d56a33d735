"""Starts the Chromium on PATH, kept off the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def path():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launched():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path(), args=FLAGS) as browser,
    ):
        yield browser
