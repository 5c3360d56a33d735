"""Schemathesis drives every operation of the OpenAPI schema against a real server on PostgreSQL and S3."""

import subprocess
import sys

import pytest

from tests.gate import reports
from tests.service.harness import add_worker, store_done

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.parametrize("settings", ["shared"], indirect=True)
def test_no_request_gives_a_server_error_or_an_undeclared_answer(settings, backend, s3, start, tmp_path):
    stores = ["--database-url", settings.database_url, "--storage-url", settings.storage_url]
    server = start("serve", "--data-dir", settings.data_dir, *stores, "--worker-timeout", 3600, env=s3.env)
    add_worker(backend, "webgpu")
    audit = store_done(backend, reports.repaired(), {"fixed/m.onnx": b"1", "reproducers/a/model.onnx": b"2"})
    # Generated ids find no audit, so the routes of results are given a real one.
    config = f'[[operations]]\ninclude-tag = "results"\nparameters = {{ "path.id" = "{audit}" }}\n'
    (tmp_path / "schemathesis.toml").write_text(config)
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{server.url}/openapi.json",
        "--checks",
        CHECKS,
    ]
    options = ["--max-examples", "25", "--phases", "coverage,fuzzing", "--generation-deterministic"]
    options += ["--suppress-health-check", "all", "--request-timeout", "120", "--max-redirects", "0"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in server.log
