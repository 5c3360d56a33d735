"""Settings that cannot work end the command with one sentence."""

import socket
import subprocess
from dataclasses import fields, replace

import pytest

from halfcheck.service.api import server
from halfcheck.service.audit import CannotRunError, UnusableInputError
from halfcheck.service.cli.serve import serve
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.settings import Settings, format_size, parse_size
from tests.service.harness import HALFCHECK, clean_environment


def test_every_setting_is_a_flag_and_a_variable():
    variables = {option.name: option.envvar for option in serve.params if option.name != "example"}
    assert variables == {field.name: f"HALFCHECK_{field.name.upper()}" for field in fields(Settings)}


def test_sizes():
    assert [parse_size(text) for text in ("10GB", "1.5 mb", "2G", "512")] == [
        10**10,
        1_500_000,
        2 * 10**9,
        512,
    ]
    assert format_size(10**10) == "10 GB"
    for text in ("", "0", "-1GB", "ten"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)


def test_serving_a_network_without_a_token_is_refused(tmp_path):
    # An empty variable is what Compose passes for a token that nobody set.
    env = clean_environment() | {"HALFCHECK_TOKENS": "", "HALFCHECK_DATA_DIR": str(tmp_path)}
    command = [*HALFCHECK, "serve", "--host", "0.0.0.0", "--port", "0"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 2 and "--allow-anonymous" in done.stderr


@pytest.mark.parametrize("waiver", [{"tokens": ("secret",)}, {"allow_anonymous": True}])
def test_a_token_or_a_waiver_allows_it(settings, waiver, monkeypatch):
    class Bound(Exception):
        pass

    def bind(address, **options):
        raise Bound(address[0])

    monkeypatch.setattr(socket, "create_server", bind)
    with pytest.raises(Bound, match=r"0\.0\.0\.0"):
        server.serve(replace(settings, host="0.0.0.0", **waiver), print)


def test_a_port_in_use_is_named(settings):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(CannotRunError, match=f"port {port}: Address already in use"):
            server.serve(replace(settings, port=port), print)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"database_url": "mysql://db"}, "postgresql://"), ({"storage_url": "/files"}, "s3://")],
)
def test_an_unsupported_store_is_refused(settings, change, cause):
    with pytest.raises(UnusableInputError, match=cause):
        Backend(replace(settings, **change))


@pytest.mark.parametrize("settings", ["shared"], indirect=True)
def test_a_missing_database_or_bucket_is_named(settings):
    with pytest.raises(CannotRunError, match=r"Cannot open the database: .*does not exist"):
        Backend(replace(settings, database_url=f"{settings.database_url}_absent"))
    with pytest.raises(CannotRunError, match="Cannot open the file store"):
        Backend(replace(settings, storage_url="s3://absent"))
