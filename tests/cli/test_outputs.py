"""An output replaces a file only once it is complete."""

import os
import resource
import stat
import subprocess
from pathlib import Path

from tests.gate.reports import overflowing
from tests.service.harness import HALFCHECK


def gate(*arguments, **details):
    Path("report.json").write_text(overflowing().model_dump_json())
    return subprocess.run([*HALFCHECK, "gate", "report.json", *arguments], text=True, **details)


def test_a_write_that_fails_names_its_file_and_replaces_none():
    for name in ("baseline.json", "summary.md"):
        Path(name).write_text("good")
    result = gate(
        "--json=baseline.json",
        "--markdown=summary.md",
        capture_output=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # The limit would cut it short too.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert (result.returncode, result.stderr) == (3, "Error: Cannot write baseline.json: File too large.\n")
    assert Path("baseline.json").read_text() == Path("summary.md").read_text() == "good"
    assert not list(Path().glob(".halfcheck*"))


def test_links_modes_and_descriptors_stay_what_they_are():
    Path("real.md").write_text("old")
    Path("real.md").chmod(0o640)
    Path("link.md").symlink_to("real.md")
    with Path("log").open("w+") as log:
        gate("--markdown=link.md", "--junit=/dev/stderr", stdout=subprocess.DEVNULL, stderr=log)
        assert "<testsuites" in log.read()
    assert Path("link.md").is_symlink() and "Halfcheck failed" in Path("real.md").read_text()
    assert stat.S_IMODE(Path("real.md").stat().st_mode) == 0o640
