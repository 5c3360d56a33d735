"""What the first release stored opens whole."""

import json
import shutil

import pytest

from halfcheck.service.audit import Report
from halfcheck.service.cli import main
from halfcheck.service.dashboard import render_html
from tests.promises.release import RELEASE, read_as_release, recorded
from tests.service.harness import running_server

FINISHED, QUEUED = (recorded("audits")[state] for state in ("finished", "queued"))


def within(then, now):
    """Whether `now` holds all of `then`. It may have more fields."""
    if isinstance(then, dict):
        return all(name in now and within(value, now[name]) for name, value in then.items())
    if isinstance(then, list):
        return len(then) == len(now) and all(map(within, then, now))
    return then == now


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(RELEASE / "data", folder / "data")
    with running_server(folder) as running:
        yield running


def test_a_finished_audit_keeps_its_record_report_and_files(server):
    url = f"/api/v1/audits/{FINISHED['id']}"
    assert within(FINISHED, server.audit(FINISHED["id"]))
    assert within(recorded("report"), server.http.get(f"{url}/report").json())
    for index, file in enumerate(FINISHED["files"]):
        stored = RELEASE / "data" / "files" / "audits" / FINISHED["id"] / "1" / str(index)
        assert server.http.get(f"{url}/files/{file['name']}").content == stored.read_bytes()
    listed = server.http.get("/api/v1/audits", params={"model_name": "model.onnx", "search": "MODEL"}).json()
    assert [audit["id"] for audit in listed["items"]] == [QUEUED["id"], FINISHED["id"]]
    for page in ("/", f"/audits/{FINISHED['id']}"):
        assert server.http.get(page).status_code == 200


def test_a_queued_audit_runs_to_its_end_with_its_settings_and_policy(server):
    audit = server.wait_until(QUEUED["id"], "done")
    assert within(QUEUED["settings"], audit["settings"])
    # Its gate judges the fixed model.
    assert (audit["verdict"], audit["exit_status"]) == ("repaired", 0)
    report = server.http.get(f"/api/v1/audits/{audit['id']}/report")
    assert report.json()["tolerance"] == 0.02
    read_as_release(report.text)


def test_an_old_report_is_a_baseline_for_the_same_model_today(server):
    audit = server.wait_until(QUEUED["id"], "done")
    fields = {"baseline_id": FINISHED["id"], "gate": "original"}
    assert server.http.post(f"/api/v1/audits/{audit['id']}/gate", data=fields).json()["passed"]


def test_a_json_report_is_read_whole_and_judged_in_every_format(tmp_path, monkeypatch):
    path = RELEASE / "report.json"
    report = Report.model_validate_json(path.read_text())
    assert within(recorded("report"), json.loads(report.model_dump_json()))
    assert "/norm/Pow" in render_html(report)

    monkeypatch.chdir(tmp_path)
    formats = ["json", "html", "junit", "sarif", "markdown"]
    for options, status in ([f"--{name}={name}" for name in formats], 1), (["--gate=fixed"], 0):
        with pytest.raises(SystemExit) as end:
            main(["gate", str(path), *options])
        assert end.value.code == status
    assert all("/norm/Pow" in (tmp_path / name).read_text() for name in formats)
