"""`audit --all`, and addresses on the Hub."""

import json
import shutil
from pathlib import Path

from tests.service import models


def test_each_model_gets_a_row_and_its_own_files_and_the_worst_status_counts(halfcheck):
    models.save(models.harmless(), Path("export/onnx/good.onnx"))
    Path("export/onnx/torn.onnx").write_text("This is not a model.")
    result = halfcheck(
        "audit", shutil.make_archive("export", "zip", "export"), "--all", "--json", "out/r.json"
    )
    _, good, torn, _ = result.stdout.splitlines()
    assert good.startswith("onnx/good.onnx") and "safe" in good and good.endswith("PASS")
    assert torn.startswith("onnx/torn.onnx") and "not an ONNX model" in torn
    assert result.returncode == 2
    (saved,) = Path("out").iterdir()
    assert (saved.name, json.loads(saved.read_text())["model"]["name"]) == ("r.onnx_good.json", "good.onnx")


def test_a_model_with_no_next_step_is_audited_for_one_when_all_are_to_take_many(halfcheck):
    models.save(models.harmless(), Path("export/encoder.onnx"))
    assert halfcheck("audit", "export", "--all", "--steps", "4").returncode == 0


def test_an_address_is_downloaded_with_its_pick_and_then_audited_as_a_file(halfcheck_here, monkeypatch):
    model, asked = models.save(models.harmless(), Path("cache/model.onnx")), []
    monkeypatch.setattr(
        "halfcheck.service.audit.models.hub.download", lambda *given, everything: asked.append(given) or model
    )
    assert halfcheck_here("audit", "hf://owner/name", "--pick", "q4", "--device", "none").returncode == 0
    assert asked == [("hf://owner/name", "q4")]
