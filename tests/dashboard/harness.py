"""What the dashboard's tests share."""

import csv
import re
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import uvicorn
from playwright.sync_api import expect

from halfcheck.service.api.app import create_app
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.settings import Settings
from tests.service.harness import store_done
from tests.support import parse

WAIT_MS = 60_000
expect.set_options(timeout=WAIT_MS)

# Each is harmless text that would become an element, a link or a formula if it were not escaped.
HOSTILE = {
    "square": '</script><b id="planted">"\'&amp;',
    "mean": '<a href="/planted">%{y}</a><br>$x$',
    "root": "=1+1",
    "norm": '@sum,"é中"\nnext line',
    "output": '<i id="planted">y</i>',
    "file": '<u id="planted">&é.onnx',
}

MODEL = {"name": "net.onnx", "mimeType": "application/octet-stream", "buffer": b"never read"}


@dataclass
class Site:
    url: str
    backend: Backend

    def open_report(self, page, report, **options):
        audit_id = store_done(self.backend, report, **options)
        page.goto(f"{self.url}/audits/{audit_id}")
        wait_for_plots(page)
        return audit_id

    def submit(self, page):
        """Start the form's audit, and return it."""
        start(page)
        expect(page).to_have_url(re.compile("/audits/"))
        return self.backend.audits.get(page.url.rpartition("/")[2])

    def files_of(self, audit):
        return {(file.field, file.name) for file in self.backend.audits.sources(audit.id)}


@contextmanager
def serving(folder, **settings):
    """The real app on a free loopback port, with no worker."""
    with (
        closing(Backend(Settings(data_dir=folder / "data", **settings))) as backend,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = uvicorn.Server(
            uvicorn.Config(create_app(backend), log_config=None, timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Site(f"http://127.0.0.1:{listener.getsockname()[1]}", backend)
        finally:
            server.should_exit = True
            thread.join()


def write_hostile_model(folder):
    """A norm that overflows, in which every name is markup or a formula."""
    model = parse(
        """g (float[2, 8] x) => (float[2, 8] y) {
            [square] squared = Mul(x, x)
            [mean] averaged = ReduceMean(squared, axes)
            [root] rms = Sqrt(averaged)
            [norm] y = Div(x, rms)
        }""",
        axes=np.array([-1]),
    )
    for node in model.graph:
        node.name = node.outputs[0].name = HOSTILE[node.name]
    model.graph.outputs[0].name = HOSTILE["output"]
    ir.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", x=np.linspace(1, 900, 16, dtype=np.float32).reshape(2, 8))
    return folder / "model.onnx", folder / "inputs.npz"


def changed(record, **fields):
    return record.model_copy(update=fields)


def start(page):
    page.get_by_role("button", name="Start the audit").click()


def pick(page, chooser, *names):
    page.set_input_files(f"[name={chooser}]", [MODEL | {"name": name} for name in names])


def wait_for_plots(page):
    expect(page.locator("body")).to_have_attribute("data-plots", "drawn")


def download(page, name, role="link"):
    with page.expect_download() as started:
        page.get_by_role(role, name=name).first.click()
    return started.value


def exported_rows(page):
    with download(page, "Export CSV", "button").path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def traces(page, plot):
    """What Plotly was given to draw, by the name in the legend."""
    return {trace.get("name"): trace for trace in page.locator(plot).evaluate("plot => plot.data")}


def tab_to(page, locator):
    for _ in range(150):
        page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {locator}")
