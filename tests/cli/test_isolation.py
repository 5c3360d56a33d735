"""A job that hangs, crashes or is interrupted ends in a sentence, and leaves nothing behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

_PROGRAM = """
import os, signal, sys, tempfile, time
from halfcheck.service import audit
from halfcheck.service import cli

def job(*arguments, progress):
    progress("Running the reference", 0.5)
    print(os.getpid(), tempfile.mkdtemp(), flush=True)
    exec(sys.argv[1])

audit.audit = job
cli.main(["audit", *sys.argv[2:]])
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in job needs fork")


@pytest.fixture
def start(example, tmp_path):
    def start(code, *options):
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, code, example[0], *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(tmp_path)},
            # A job started in the background by a shell inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        child, scratch = process.stdout.readline().split()
        return process, int(child), scratch

    return start


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("os.kill(os.getpid(), signal.SIGFPE)", "with SIGFPE (running the reference)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "lack of memory"),
        ("os._exit(0)", "ended with status 0"),
        ("raise KeyError('x')", "failed unexpectedly (KeyError"),
    ],
)
def test_a_death_is_status_3_and_one_sentence(start, code, complaint):
    process, _, scratch = start(code)
    [sentence] = process.communicate(timeout=120)[1].splitlines()
    assert process.returncode == 3
    assert complaint in sentence
    assert not os.path.lexists(scratch)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_ends_the_child_and_is_not_a_failed_gate(start, number):
    process, child, scratch = start("time.sleep(600)")
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number
    assert not psutil.pid_exists(child)
    assert not os.path.lexists(scratch)


def test_the_child_does_not_outlive_a_killed_command(start):
    process, _, _ = start("time.sleep(600)")
    process.kill()
    # The pipes close only once the child, which shares them, is gone too.
    assert process.communicate(timeout=120) == ("", "")


@pytest.mark.parametrize(
    ("command", "given", "tunables"),
    [("audit", None, "glibc.malloc.hugetlb=1"), ("audit", "", ""), ("devices", None, None)],
)
def test_an_audit_starts_over_with_large_pages_and_the_same_arguments(monkeypatch, command, given, tunables):
    program = """
import os, sys
from halfcheck.service import cli
cli.main = lambda: print(ascii([os.environ.get("GLIBC_TUNABLES"), *sys.argv[1:]]))
cli.launch()
"""
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if given is not None:
        monkeypatch.setenv("GLIBC_TUNABLES", given)
    printed = subprocess.check_output([sys.executable, "-c", program, command, "é $x.onnx"], text=True)
    assert printed.splitlines() == [ascii([tunables, command, "é $x.onnx"])]
