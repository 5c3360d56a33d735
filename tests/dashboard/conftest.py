"""A real Chromium, real reports, and a server whose audits the tests move from state to state."""

from contextlib import ExitStack

import onnx_ir as ir
import pytest

from halfcheck.service.audit import AuditOptions, audit
from tests.dashboard import chromium
from tests.dashboard.harness import WAIT_MS, serving, write_hostile_model
from tests.support import parse, require


# Not for the whole session: while Playwright runs, this thread has an event loop that other tests trip over.
@pytest.fixture(scope="module")
def browser():
    require(chromium.path(), "Chromium on PATH")
    with chromium.launched() as launched:
        yield launched


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(serving(tmp_path, **settings))


@pytest.fixture
def page(browser, serve):
    """A tab that fails its test on any script error or console error. It closes before the servers stop."""
    context = browser.new_context(viewport={"width": 1280, "height": 900}, locale="en-US", timezone_id="UTC")
    context.set_default_timeout(WAIT_MS)
    tab = context.new_page()
    tab.complaints = []
    tab.on("pageerror", lambda error: tab.complaints.append(str(error)))
    tab.on("console", lambda message: message.type == "error" and tab.complaints.append(message.text))
    yield tab
    context.close()
    # Chromium logs every 4xx answer. The tests that provoke one check what the page says.
    assert [text for text in tab.complaints if "responded with a status of 4" not in text] == []


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture(scope="session")
def audit_example(example, tmp_path_factory):
    def run(**options):
        folder = tmp_path_factory.mktemp("results")
        files = {"inputs": [example[1]], "fixed": folder / "fixed.onnx", "reproducers": folder / "cases"}
        return audit(example[0], AuditOptions(devices=["none"], **files | options))

    return run


@pytest.fixture(scope="session")
def repaired(audit_example):
    return audit_example()


@pytest.fixture(scope="session")
def unsafe(audit_example):
    return audit_example(tolerance=1e-7)


@pytest.fixture(scope="session")
def safe(audit_example):
    """Generated inputs lack the outlier that breaks the example."""
    return audit_example(inputs=[])


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    model, inputs = write_hostile_model(tmp_path_factory.mktemp("hostile"))
    return audit(model, AuditOptions(inputs=[inputs], devices=["none"], predict=["cuda"]))


@pytest.fixture(scope="session")
def audit_lrn(tmp_path_factory):
    """Audits a model for WebGPU, which has no kernel for its LRN."""
    path = tmp_path_factory.mktemp("lrn") / "lrn.onnx"
    graph = """g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {
        [relu] r = Relu(x)
        [lrn] y = LRN<size=3>(r)
    }"""
    ir.save(parse(graph), path)
    return lambda **options: audit(path, AuditOptions(devices=["none"], predict=["webgpu"], **options))
