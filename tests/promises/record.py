"""Records what a release stores and offers, for later releases to be tested against.

    PYTHONPATH=CHECKOUT/.dev:. python -m tests.promises.record FOLDER

`release1` was recorded from a checkout of commit 504a07c. Never record a folder again: add one.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from halfcheck.service.audit import AuditOptions, Report
from halfcheck.service.example import write_example
from tests.promises import surface
from tests.service.harness import running_server


def record(target, work):
    model, inputs = write_example(work)
    with running_server(work) as server:
        finished = server.wait_until(server.submit(model, inputs))
        report = server.http.get(f"/api/v1/audits/{finished['id']}/report").json()
        openapi = server.http.get("/openapi.json").json()
        server.stop()
    with running_server(work, "--no-worker") as server:
        queued = server.audit(server.submit(model, inputs, tolerance="0.02", seed="7", gate="fixed"))
        server.stop()

    shutil.copytree(work / "data" / "files", target / "data" / "files")
    with closing(sqlite3.connect(work / "data" / "halfcheck.sqlite")) as database:
        database.execute("VACUUM INTO ?", [str(target / "data" / "halfcheck.sqlite")])
    documents = {
        "audits": {"finished": finished, "queued": queued},
        "report": report,
        "report.schema": Report.model_json_schema(mode="serialization"),
        "options.schema": AuditOptions.model_json_schema(),
        "openapi": openapi,
        "flags": surface.flags(),
        "python": surface.python_names(),
    }
    for name, document in documents.items():
        (target / f"{name}.json").write_text(json.dumps(document, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]).absolute(), Path(scratch))
