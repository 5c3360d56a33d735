"""Reports, the gate and downloads, from stored audits."""

import io
import zipfile
from xml.etree import ElementTree

import pytest

from halfcheck.service.audit import Report, UnusableInputError
from halfcheck.service.gate import Policy
from halfcheck.service.jobs.queue import Attempt
from tests.gate import reports
from tests.service.harness import on_both_stores, store_done, store_queued


def url(audit_id, tail):
    return f"/api/v1/audits/{audit_id}/{tail}"


def unzipped(response):
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_report_comes_in_every_format(api, backend):
    report = reports.overflowing("square")
    audit = store_done(backend, report)

    def get(format):
        return api.get(url(audit, "report"), params={"format": format}).raise_for_status()

    assert Report.model_validate_json(get("json").content) == report
    assert ElementTree.fromstring(get("junit").content).find(".//failure") is not None
    assert get("sarif").json()["version"] == "2.1.0"
    assert "square" in get("markdown").text
    assert "square" in get("html").text and get("html").headers["content-disposition"].startswith(
        "attachment"
    )


@pytest.mark.parametrize("tail", ["report", "gate", "fixed-model", "reproducers", "files/report.json"])
def test_an_audit_without_results_says_why(api, backend, tail):
    audit = store_queued(backend)
    assert "is queued" in api.get(url(audit, tail)).json()["detail"]
    backend.queue.fail(Attempt(audit, 1), UnusableInputError("The file is odd."))
    response = api.get(url(audit, tail))
    assert response.status_code == 409 and response.json()["detail"].endswith("failed: The file is odd.")


def test_the_gate_uses_the_audits_own_policy_until_it_is_given_another(api, backend):
    audit = store_done(backend, reports.repaired(), policy=Policy(gate="fixed"))
    assert api.get(url(audit, "gate")).json()["passed"]
    assert api.post(url(audit, "gate")).json()["passed"]
    assert not api.post(url(audit, "gate"), data={"gate": "original"}).json()["passed"]
    strict = {"policy": ("halfcheck.toml", b'gate = "fixed"\ntolerance = 1e-4')}
    assert not api.post(url(audit, "gate"), files=strict).json()["passed"]
    assert b"<failure" in api.post(url(audit, "gate?format=junit"), files=strict).content
    assert api.get(url(audit, "gate")).json()["passed"]


def test_a_baseline_excuses_what_failed_before(api, backend):
    old, same = (store_done(backend, reports.overflowing("square")) for _ in range(2))
    worse = store_done(backend, reports.overflowing("square", "cube"))
    as_file = {"baseline": ("old.json", api.get(url(old, "report")).content)}
    for baseline in ({"data": {"baseline_id": old}}, {"files": as_file}):
        assert api.post(url(same, "gate"), **baseline).json()["passed"]
        assert not api.post(url(worse, "gate"), **baseline).json()["passed"]
    assert api.post(url(same, "gate"), files={"baseline": ("old.json", b"{}")}).status_code == 422


@on_both_stores
def test_the_fixed_model_downloads_under_its_name(api, backend):
    content = bytes(range(256)) * 40_000
    audit = store_done(backend, reports.repaired(), {'fixed/größe";.onnx': content})
    response = api.get(url(audit, "fixed-model"))
    assert response.content == content
    assert response.headers["content-disposition"] == (
        "attachment; filename=\"gr__e__.onnx\"; filename*=UTF-8''gr%C3%B6%C3%9Fe%22%3B.onnx"
    )


def test_a_fixed_model_with_a_data_file_comes_whole_in_a_zip(api, backend):
    audit = store_done(
        backend, reports.repaired(), {"fixed/m.onnx": b"graph", "fixed/m.onnx.data": b"weights"}
    )
    assert unzipped(api.get(url(audit, "fixed-model"))) == {"m.onnx": b"graph", "m.onnx.data": b"weights"}
    assert api.get(url(audit, "files/fixed/m.onnx.data")).content == b"weights"


def test_reproducers_download_together_or_one_by_one(api, backend):
    files = {"reproducers/a/model.onnx": b"1", "reproducers/ab/model.onnx": b"2"}
    audit = store_done(backend, reports.overflowing(), files)
    assert unzipped(api.get(url(audit, "reproducers"))) == {"a/model.onnx": b"1", "ab/model.onnx": b"2"}
    assert unzipped(api.get(url(audit, "reproducers/a"))) == {"a/model.onnx": b"1"}
    for absent in ("reproducers/b", "fixed-model", "files/halfcheck.sqlite"):
        assert api.get(url(audit, absent)).status_code == 404
