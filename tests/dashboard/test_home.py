"""The upload form and the list of audits."""

import re

from playwright.sync_api import expect

from halfcheck.service.dashboard.routes import AUDITS_PER_PAGE
from halfcheck.service.jobs.queue import Attempt
from halfcheck.service.storage.workers import WorkerRow
from tests.dashboard.harness import tab_to
from tests.service.harness import store_done, store_queued

MODEL = {"name": "net.onnx", "mimeType": "application/octet-stream", "buffer": b"never read"}


def submit(page, site):
    page.get_by_role("button", name="Start the audit").click()
    expect(page).to_have_url(re.compile("/audits/"))
    return site.backend.audits.get(page.url.rpartition("/")[2])


def test_the_chosen_options_reach_the_audit(page, site):
    webgpu = {"name": "webgpu", "usable": True, "adapter": "llvmpipe", "hardware": False, "reason": None}
    cuda = {"name": "cuda", "usable": False, "adapter": None, "hardware": None, "reason": "No driver."}
    devices = [device | {"versions": {}} for device in (webgpu, cuda)]
    site.backend.workers.beat(WorkerRow("one", "host", ["cpu", "gpu:webgpu"], devices))
    page.goto(site.url)
    expect(page.get_by_text("No audits yet. Drop a model")).to_be_visible()

    page.set_input_files("[name=model]", MODEL)
    page.get_by_text("Devices, rules and tolerance").click()
    expect(page.get_by_label("CUDA Unavailable: No driver.")).to_be_disabled()
    page.get_by_label("WebGPU llvmpipe (software adapter)").check()
    page.get_by_label("Predict CUDA").check()
    page.get_by_label("Only the rules I pick").check()
    page.get_by_role("button", name="Start the audit").click()
    expect(page.get_by_role("alert")).to_contain_text("at least one rule")
    page.get_by_label("mean_to_sum").check()
    page.get_by_label("pow2_div").check()
    page.get_by_label("Tolerance").fill("0.002")
    page.get_by_label("Dimensions").fill("batch = 2, sequence length=9")

    settings = submit(page, site).settings
    assert (settings.devices, settings.predict) == (["webgpu"], ["cuda"])
    assert (settings.rewrites, settings.tolerance) == (["mean_to_sum", "pow2_div"], 0.002)
    assert settings.dims == {"batch": 2, "sequence length": 9}


def test_files_dropped_together_are_sorted_into_model_and_inputs(page, site):
    page.goto(site.url)
    files = page.evaluate_handle(
        """names => {
            const transfer = new DataTransfer();
            for (const name of names) transfer.items.add(new File(["12"], name));
            return transfer;
        }""",
        ["net.onnx", "net.onnx.data", "Sample.NPZ"],
    )
    page.dispatch_event("h1", "drop", {"dataTransfer": files})
    expect(page.locator(".chosen")).to_have_text(
        ["net.onnx, net.onnx.data (4 bytes)", "Sample.NPZ (2 bytes)"]
    )

    page.get_by_role("button", name="Remove the inputs").click()
    expect(page.locator(".chosen").last).to_be_empty()
    assert submit(page, site).model_name == "net.onnx"


def test_the_form_works_by_keyboard(page, site):
    page.goto(site.url)
    with page.expect_file_chooser() as chooser:
        tab_to(page, page.locator("[name=model]"))
        page.keyboard.press("Space")
    chooser.value.set_files(MODEL)
    tab_to(page, page.get_by_role("button", name="Start the audit"))
    page.keyboard.press("Enter")
    expect(page.locator(".badge")).to_have_text("Queued")


def test_a_refusal_names_its_cause_and_keeps_the_form(page, serve):
    site = serve(max_upload_size=10_000)
    page.goto(site.url)
    for file, cause in [
        ([], "Choose a model first."),
        (MODEL | {"buffer": b""}, "net.onnx is empty."),
        (MODEL | {"buffer": bytes(20_000)}, "The files are 20 kB, and this server takes up to 10 kB."),
    ]:
        page.set_input_files("[name=model]", file)
        page.get_by_role("button", name="Start the audit").click()
        expect(page.get_by_role("alert")).to_have_text(cause)
    expect(page.locator(".chosen").first).to_contain_text("net.onnx")
    assert site.backend.audits.page().total == 0


def test_an_upload_shows_its_progress_and_can_be_stopped(page, site):
    page.goto(site.url)
    slow_link = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 20_000}
    page.context.new_cdp_session(page).send("Network.emulateNetworkConditions", slow_link)
    page.set_input_files("[name=model]", MODEL | {"buffer": bytes(5_000_000)})
    page.get_by_role("button", name="Start the audit").click()

    expect(page.locator("#sent")).to_have_text(re.compile(r"Uploading: [\d.]+ kB of 5 MB"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Start the audit")).to_be_focused()


def test_search_and_paging(page, site, repaired):
    store_done(site.backend, repaired)
    for number in range(AUDITS_PER_PAGE + 1):
        site.backend.audits.cancel(store_queued(site.backend, f"a&b {number}.onnx"))
    rows = page.locator("#audits tbody tr")

    page.goto(f"{site.url}/?page=99")
    expect(rows).to_have_count(2)
    expect(rows.last).to_contain_text("Repaired")
    expect(rows.last).to_contain_text(repaired.summary)

    page.get_by_label("Search audits").fill("A&B")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(AUDITS_PER_PAGE)
    page.get_by_role("link", name="Older").click()
    expect(rows.get_by_role("link")).to_have_text(["a&b 0.onnx"])

    page.get_by_label("Search audits").fill("nothing")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Show all audits")).to_be_visible()


def test_the_list_follows_an_audit_without_losing_the_form(page, site):
    audit_id = store_queued(site.backend)
    page.goto(site.url)
    page.set_input_files("[name=model]", MODEL)
    site.backend.queue.claim(Attempt(audit_id, 1))
    expect(page.locator("#audits .badge")).to_have_text("Running")
    expect(page.locator(".chosen").first).to_contain_text("net.onnx")
