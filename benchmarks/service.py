"""The service under load, with a real PostgreSQL and S3 server on loopback (`.ci/install-servers`).

    python -m benchmarks.service [load] [status] [upload]

It exits with 1 if a target is missed. It needs Linux, curl, and 15 GB of free disk for `upload`.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from halfcheck.service.audit import AuditOptions
from halfcheck.service.client import audit_on_server
from halfcheck.service.example import write_example
from tests.service import models
from tests.service.harness import Process, Server, running_server, wait_for
from tests.service.servers import S3, Postgres

AUDITS, CLIENTS, WORKERS = 200, 20, 3
MEAN_SECONDS_BETWEEN_KILLS = 15
STATUS_CALLS, STATUS_LIMIT_MS = 1000, 100
UPLOAD_BYTES, MEMORY_LIMIT_BYTES = 3 * 10**9, 300 * 10**6


class Stores:
    def __init__(self, postgres: Postgres, s3: S3, folder: Path) -> None:
        self.s3 = s3
        self._postgres = postgres
        self._folder = folder

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def new_shared(self) -> dict[str, str]:
        urls = {
            "HALFCHECK_DATABASE_URL": self._postgres.new_database(),
            "HALFCHECK_STORAGE_URL": self.s3.new_url(),
        }
        return self.s3.env | urls

    def both(self) -> dict[str, dict[str, str]]:
        return {"SQLite and a folder": {}, "PostgreSQL and S3": self.new_shared()}


@contextmanager
def dying_workers(stores: Stores, env: dict[str, str]) -> Iterator[list[Process]]:
    """Workers of which a random one gets SIGKILL now and then. Yields the list of those killed."""

    def start() -> Process:
        folder = stores.new_folder()  # As on a new machine, so only its silence shows that a worker died.
        return Process(folder / "log", "worker", "--data-dir", folder, env=env)

    workers, killed = [start() for _ in range(WORKERS)], []
    stop, chance = threading.Event(), random.Random(0)

    def kill_at_random() -> None:
        while not stop.wait(chance.uniform(0, 2 * MEAN_SECONDS_BETWEEN_KILLS)):
            killed.append(workers.pop(chance.randrange(WORKERS)))
            killed[-1].kill()
            workers.append(start())

    killer = threading.Thread(target=kill_at_random)
    killer.start()
    try:
        yield killed
    finally:
        stop.set()
        killer.join()
        for worker in workers:
            worker.kill()


def load(stores: Stores) -> bool:
    env, folder = stores.new_shared(), stores.new_folder()
    model, inputs = write_example(folder)
    options = AuditOptions(inputs=[inputs], devices=["none"])

    def audit_one(number: int) -> bool:
        path = Path(shutil.copy(model, folder / f"{number}.onnx"))
        report = audit_on_server(server.url, path, options)
        return (report.model.name, report.verdict) == (path.name, "repaired")

    start = time.monotonic()
    with running_server(folder, env=env) as server, dying_workers(stores, env) as killed:
        with ThreadPoolExecutor(CLIENTS) as clients:
            right = sum(clients.map(audit_one, range(AUDITS)))
        seconds = time.monotonic() - start
        page = server.http.get("/api/v1/audits", params={"limit": AUDITS}).json()
    keys = [
        blob["path"].split("/")
        for blob in stores.s3.open(env["HALFCHECK_STORAGE_URL"]).list("audits").collect()
    ]
    result_sets = Counter(audit for audit, _ in {(key[1], key[2]) for key in keys})
    single = sum(result_sets[audit["id"]] == 1 and audit["status"] == "done" for audit in page["items"])
    restarted = sum(audit["interruptions"] > 0 for audit in page["items"])
    print(
        f"{page['total']} audits from {CLIENTS} clients on {WORKERS} workers in {seconds:.0f} s: "
        f"{len(killed)} workers killed, {restarted} audits started again, "
        f"{right} clients' calls got their own report, {single} audits have exactly one in storage"
    )
    return page["total"] == right == single == AUDITS


def status(stores: Stores) -> bool:
    def percentiles(server: Server, audit: str) -> tuple[float, float]:
        times = []
        for _ in range(STATUS_CALLS):
            start = time.perf_counter()
            server.audit(audit)
            times.append((time.perf_counter() - start) * 1000)
        return statistics.median(times), statistics.quantiles(times, n=20)[-1]

    met = True
    for name, env in stores.both().items():
        folder = stores.new_folder()
        with running_server(folder, "--worker", env=env) as server:
            audit = server.submit(models.save(models.endless(), folder / "endless.onnx"))
            wait_for(
                lambda audit=audit, server=server: server.audit(audit)["progress"] > 0, "the model to run"
            )
            median, busy = percentiles(server, audit)
            assert server.audit(audit)["status"] == "running"
            server.http.post(f"/api/v1/audits/{audit}/cancel")
            wait_for(lambda server=server: server.audit_process() is None, "the audit to stop")
            _, idle = percentiles(server, audit)
        print(
            f"Status on {name}: p95 {busy:.1f} ms while an audit runs "
            f"(median {median:.1f} ms, {busy / idle:.1f}x the idle p95)"
        )
        met &= busy < STATUS_LIMIT_MS
    return met


def upload(stores: Stores) -> bool:
    path = stores.new_folder() / "large.onnx"
    with path.open("wb") as file:
        for _ in range(UPLOAD_BYTES // 10**7):
            file.write(os.urandom(10**7))
    ways = {
        "multipart": ["audits", "-F", f"model=@{path}"],
        "streamed": ["uploads", "-X", "POST", "-T", str(path)],
    }
    met = True
    for way, (route, *arguments) in ways.items():
        for name, env in stores.both().items():
            folder = stores.new_folder()
            with running_server(folder, "--worker", env=env) as server:
                idle, start = _peak_memory(server), time.monotonic()
                command = ["curl", "-sSf", "--noproxy", "*", f"{server.url}/api/v1/{route}", *arguments]
                answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
                seconds = time.monotonic() - start
                if way == "multipart":
                    # The server's own worker fetches the file, which is no model.
                    server.wait_until(answer["id"], "failed")
                    server.http.delete(f"/api/v1/audits/{answer['id']}")
                peak = _peak_memory(server)
            shutil.rmtree(folder)
            print(
                f"3 GB {way} to {name}: {seconds:.0f} s, server's peak {peak / 1e6:.0f} MB "
                f"({peak / idle:.2f}x idle, {peak / UPLOAD_BYTES:.1%} of the file)"
            )
            met &= peak < MEMORY_LIMIT_BYTES
    return met


def _peak_memory(server: Server) -> int:
    status_file = Path(f"/proc/{server.popen.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status_file)[0]) * 1024


def main() -> None:
    parts = {"load": load, "status": status, "upload": upload}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(1))  # So that the servers are stopped.
    chosen = [parts[name] for name in parser.parse_args().parts]
    with (
        tempfile.TemporaryDirectory(prefix="halfcheck-benchmark-") as folder,
        closing(Postgres()) as postgres,
        closing(S3(Path(folder))) as s3,
    ):
        met = []
        for part in chosen:
            before = os.getloadavg()[0]
            met.append(part(Stores(postgres, s3, Path(folder))))
            print(
                f"  load average {before:.1f} before, {os.getloadavg()[0]:.1f} after, {os.cpu_count()} cores"
            )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
