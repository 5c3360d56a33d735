import json
from pathlib import Path

import pytest

from tests.gate.reports import overflowing, repaired, report, run


@pytest.fixture
def saved(tmp_path):
    def save(judged, name="report.json", encoding="utf-8"):
        (tmp_path / name).write_text(judged.model_dump_json(), encoding)
        return tmp_path / name

    return save


def test_the_exit_status_is_the_gates(halfcheck_here, saved):
    path = saved(repaired(), encoding="utf-8-sig")
    assert halfcheck_here("gate", path).returncode == 1
    assert halfcheck_here("gate", path, "--gate", "fixed").returncode == 0
    assert halfcheck_here("gate", path, "--baseline", path).returncode == 0


def test_fail_on_fallback_keeps_the_policys_exceptions(halfcheck_here, saved):
    path = saved(report(run(0.001), run(0.001, device="webgpu", on_cpu={"norm1": "LRN"})))
    assert halfcheck_here("gate", path).returncode == 0
    result = halfcheck_here("gate", path, "--fail-on-fallback")
    assert result.returncode == 1
    assert "failed: CPU fallback of norm1 on webgpu" in result.stdout
    Path("halfcheck.toml").write_text("allowed_fallbacks = ['LRN']")
    assert halfcheck_here("gate", path, "--fail-on-fallback").returncode == 0


def test_the_nearest_policy_applies_and_is_named_and_a_flag_overrides_it(halfcheck_here, saved, monkeypatch):
    path = saved(overflowing(error=0.05))
    Path("pyproject.toml").write_text("[tool.halfcheck]\ntolerance = 0.1")
    Path("models").mkdir()
    Path("models/pyproject.toml").write_text("[project]\nname = 'other'")
    monkeypatch.chdir("models")
    result = halfcheck_here("gate", path)
    assert result.returncode == 0
    assert "pyproject.toml" in result.stdout
    assert halfcheck_here("gate", path, "--tolerance", "0.02").returncode == 1


def test_a_broken_policy_is_not_skipped(halfcheck_here, saved):
    Path("pyproject.toml").write_text("[tool.halfcheck]\nmin_headroom = ")
    assert halfcheck_here("gate", saved(report(run(0.001)))).returncode == 2


def test_standard_output_holds_only_the_format_sent_there(halfcheck_here, saved):
    result = halfcheck_here("gate", saved(overflowing(error=float("inf"))), "--json", "-")
    assert json.loads(result.stdout)["runs"][0]["error"] == "Infinity"
    assert "UNSAFE" in result.stderr
