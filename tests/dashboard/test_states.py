"""An audit that has no report says why, and what to do next."""

import httpx
import pytest
from playwright.sync_api import expect

from halfcheck.service.audit import CannotRunError
from halfcheck.service.audit.report.findings import EarlyDiagnosis
from halfcheck.service.jobs.queue import Attempt
from tests.service.harness import store_queued


def test_queued_then_running_then_failed(page, site, repaired):
    attempt = Attempt(store_queued(site.backend), 1)
    page.goto(f"{site.url}/audits/{attempt.audit_id}")
    expect(page.locator("#stage")).to_contain_text("halfcheck worker")

    site.backend.queue.claim(attempt)
    site.backend.queue.report_progress(attempt, "planning the repair", 0.4)
    expect(page.locator("#stage h2")).to_have_text("Planning the repair")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.4")

    diagnosis = EarlyDiagnosis(summary="It breaks.", findings=repaired.findings).model_dump(mode="json")
    site.backend.queue.report_progress(attempt, "planning the repair", 0.5, diagnosis=diagnosis)
    expect(page.locator("#diagnosis")).to_contain_text(repaired.findings[0].node)

    site.backend.queue.fail(attempt, CannotRunError("`<b>` took too long; set others with --dim NAME=N."))
    expect(page.locator(".notice h2")).to_have_text(["<b> took too long; set others with “Dimensions”."])
    expect(page.get_by_text("Try again with smaller inputs")).to_be_visible()


def test_cancel_then_delete(page, site):
    audit_id = store_queued(site.backend)
    page.goto(f"{site.url}/audits/{audit_id}")
    page.get_by_role("button", name="Cancel the audit").click()
    expect(page.get_by_text("Its files are kept")).to_be_visible()
    page.wait_for_load_state()

    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Delete").click()
    assert site.backend.audits.get(audit_id).status == "cancelled"

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No audits yet")).to_be_visible()


def test_progress_resumes_after_the_server_was_unreachable(page, site):
    attempt = Attempt(store_queued(site.backend), 1)
    page.goto(f"{site.url}/audits/{attempt.audit_id}")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("this page keeps trying")

    site.backend.queue.claim(attempt)
    page.context.set_offline(False)
    expect(page.locator(".badge")).to_have_text("Running")
    expect(page.locator("#problem")).to_be_empty()
    page.complaints[:] = [text for text in page.complaints if "ERR_INTERNET_DISCONNECTED" not in text]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/audits/abc", 404, "There is no audit"),
        ("/compare?after={queued}", 409, "is queued"),
        ("/?page=0", 422, "page"),
        ("/trend", 422, "model"),
        ("/audit/abc", 404, "There is no page"),
        ("/example", 405, "There is no page"),
    ],
)
def test_a_wrong_address_gets_a_page(site, path, status, cause):
    address = site.url + path.format(queued=store_queued(site.backend))
    response = httpx.get(address, headers={"Accept": "text/html"}, trust_env=False)
    assert (response.status_code, response.headers["content-type"]) == (status, "text/html; charset=utf-8")
    assert cause in response.text.partition("<h2>")[2].partition("</h2>")[0]
