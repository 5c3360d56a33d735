"""A real PostgreSQL and a real S3 server, on loopback. `.ci/install-servers` installs them."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.service.harness import PATIENCE, clean_environment, wait_for

POSTGRES = max(
    Path("/usr/lib/postgresql").glob("*/bin"), key=lambda bin: float(bin.parent.name), default=None
)
WEED = shutil.which(
    "weed", path=f"{Path(__file__).parents[2] / '.tools/s3/bin'}{os.pathsep}{os.environ['PATH']}"
)


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Postgres:
    def __init__(self):
        # PostgreSQL refuses to run as root, and no other user may enter pytest's folders.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="halfcheck-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        (self._port,) = free_ports(1)
        self._running = False
        self._run(
            "initdb", "--auth=trust", "--username=halfcheck", "--encoding=UTF8", "--locale=C", "--no-sync"
        )
        self.start()

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -c unix_socket_directories="
        self._run("pg_ctl", "start", "-w", "-t", str(PATIENCE), "-l", self._folder / "log", "-o", options)
        self._running = True

    def crash(self):
        """Stop with no checkpoint, as a power cut would."""
        self._run("pg_ctl", "stop", "-w", "-m", "immediate")
        self._running = False

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def close(self):
        if self._running:
            self.crash()
        shutil.rmtree(self._folder)

    def _url(self, database):
        return f"postgresql://halfcheck@127.0.0.1:{self._port}/{database}"

    def _run(self, program, *arguments):
        command = [POSTGRES / program, "-D", self._folder / "data", *arguments]
        subprocess.run(
            command,
            user=self._user,
            cwd=self._folder,
            env=clean_environment(),
            stdout=subprocess.DEVNULL,
            check=True,
        )


class S3:
    BUCKET = "halfcheck"

    def __init__(self, folder):
        self._folder = folder
        parts = ["master", "volume", "filer", "s3"]
        ports = dict(
            zip([f"{p}.port{kind}" for p in parts for kind in ("", ".grpc")], free_ports(8), strict=True)
        )
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_REGION": "us-east-1",
        }
        keys = {"accessKey": self.env["AWS_ACCESS_KEY_ID"], "secretKey": self.env["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.raftHashicorp": "true",
            "volume.max": 50,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            **ports,
        }
        self._command = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
        self.start()

    def start(self):
        with (self._folder / "log").open("ab") as log:
            self.popen = subprocess.Popen(
                self._command, cwd=self._folder, env=clean_environment(), stdout=log, stderr=log
            )
        try:
            wait_for(self._accepts_files, f"seaweedfs; see {self._folder / 'log'}")
        except BaseException:
            self.close()
            raise

    def new_url(self):
        return f"s3://{self.BUCKET}/{secrets.token_hex(4)}"

    def open(self, url, **options):
        config = {name.lower(): value for name, value in self.env.items()}
        return S3Store.from_url(url, config=config, client_options={"allow_http": True}, **options)

    def close(self):
        self.popen.kill()
        self.popen.wait()

    def _accepts_files(self):
        assert self.popen.poll() is None, (self._folder / "log").read_text()
        credentials = f"{self.env['AWS_ACCESS_KEY_ID']}:{self.env['AWS_SECRET_ACCESS_KEY']}"
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", credentials]
        bucket = f"{self.env['AWS_ENDPOINT_URL']}/{self.BUCKET}"
        # It may exist already.
        subprocess.run(["curl", "-s", "--noproxy", "*", "-X", "PUT", *signed, bucket], capture_output=True)
        try:
            self.open(self.new_url(), retry_config={"max_retries": 0}).put("probe", b"1")
        except (BaseError, OSError):
            return False
        return True
