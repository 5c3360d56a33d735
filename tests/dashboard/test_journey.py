"""From upload to download, on a real server whose worker runs real audits."""

import re
import zipfile

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from halfcheck.service.audit import AuditOptions, Report, audit
from tests.dashboard.harness import download, start, tab_to, wait_for_plots
from tests.service.harness import PATIENCE, running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("server")) as running:
        yield running


def wait_for_report(page):
    expect(page.locator("#verdict")).to_be_visible(timeout=PATIENCE * 1000)
    wait_for_plots(page)


def test_upload_to_download(page, server, example, tmp_path):
    model, inputs = example
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    page.set_input_files("[name=model]", model)
    page.set_input_files("[name=inputs]", inputs)
    start(page)
    wait_for_report(page)

    expect(page.locator("#verdict .badge")).to_have_text("Repaired")
    expect(page.locator("#verdict").get_by_role("link", name="/norm/Pow")).to_be_in_viewport()
    expect(page.get_by_role("link", name="Download fixed model")).to_be_in_viewport()

    expect(page.locator("#finding-1 .applied")).to_be_visible()
    expect(page.locator("#changes code").first).to_be_in_viewport()

    fixed = tmp_path / "fixed.onnx"
    download(page, "Download fixed model").save_as(fixed)
    onnx.checker.check_model(fixed, full_check=True)
    assert audit(fixed, AuditOptions(inputs=[inputs], devices=["none"])).verdict == "safe"

    with zipfile.ZipFile(download(page, "Reproducer").path()) as reproducer:
        assert any(name.endswith("/model.onnx") for name in reproducer.namelist())
    report = Report.model_validate_json(download(page, "JSON").path().read_bytes())
    download(page, "HTML").save_as(tmp_path / "report.html")
    assert all(url.startswith(server.url) for url in requested)
    assert page.complaints == []

    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#verdict h2")).to_have_text(report.summary)


def test_the_example_by_keyboard_alone(page, server):
    page.goto(server.url)
    tab_to(page, page.get_by_role("button", name="Audit the built-in example"))
    page.keyboard.press("Enter")
    wait_for_report(page)

    tab_to(page, page.get_by_role("link", name="Download fixed model"))
    with page.expect_download() as started:
        page.keyboard.press("Enter")
    assert started.value.suggested_filename.endswith(".onnx")


def test_inputs_that_do_not_fit_end_on_the_reason_and_can_be_replaced(page, server, example, tmp_path):
    np.savez(tmp_path / "wrong.npz", pixels=np.zeros(3), other=np.zeros(3))
    page.goto(server.url)
    page.set_input_files("[name=model]", example[0])
    page.set_input_files("[name=inputs]", tmp_path / "wrong.npz")
    start(page)

    expect(page.locator(".notice .badge")).to_have_text("Failed", timeout=PATIENCE * 1000)
    expect(page.locator(".notice h2")).to_have_text(re.compile("hidden_states"))

    page.get_by_role("link", name="Change and audit again").click()
    page.get_by_role("button", name="Remove wrong.npz").click()
    page.set_input_files("[name=inputs]", example[1])
    start(page)
    wait_for_report(page)
    expect(page.locator("#verdict .badge")).to_have_text("Repaired")
