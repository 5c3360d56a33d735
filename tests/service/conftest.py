import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from halfcheck.service.api.app import create_app
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.settings import Settings
from tests.service import servers
from tests.service.harness import Process, Server
from tests.support import require


@pytest.fixture(scope="session")
def postgres():
    require(servers.POSTGRES, "PostgreSQL (.ci/install-servers)")
    with closing(servers.Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    require(servers.WEED and shutil.which("curl"), "seaweedfs and curl (.ci/install-servers)")
    with closing(servers.S3(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def settings(request, tmp_path, monkeypatch):
    """SQLite and a folder; or, under `on_both_stores`, also PostgreSQL and S3."""
    local = Settings(data_dir=tmp_path / "data")
    if getattr(request, "param", "local") == "local":
        return local
    s3 = request.getfixturevalue("s3")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    database_url = request.getfixturevalue("postgres").new_database()
    return replace(local, database_url=database_url, storage_url=s3.new_url())


@pytest.fixture
def backend(settings):
    with closing(Backend(settings)) as opened:
        yield opened


@pytest.fixture
def make_api(backend):
    """An in-process client of an app with no worker, under changed settings."""

    def make(base_url="http://localhost", **changes):
        backend.settings = backend.queue.settings = replace(backend.settings, **changes)
        return TestClient(create_app(backend), base_url=base_url, follow_redirects=False)

    return make


@pytest.fixture
def api(make_api):
    return make_api()


@pytest.fixture
def start(tmp_path):
    """Starts `halfcheck serve` or `halfcheck worker`, and kills it after the test."""
    started = []

    def start(command, *arguments, **details):
        log = tmp_path / f"{command}-{len(started)}.log"
        is_server = command == "serve"
        started.append(
            Server(log, *arguments, **details) if is_server else Process(log, command, *arguments, **details)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
