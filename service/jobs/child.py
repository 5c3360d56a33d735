"""The process that reads a model or loads a GPU driver, either of which can crash or hang it.

It takes one JSON request on stdin, and answers with lines of JSON on stdout: any number of
`progress` messages, then one of `result`, `failure` or `outage`.
"""

import ctypes
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from halfcheck.service.audit import AuditOptions, HalfcheckError, audit
from halfcheck.service.audit.errors import DISK_FULL_ERRNOS
from halfcheck.service.gate import Policy, evaluate
from halfcheck.service.tuning import dedicate_process

_PR_SET_PDEATHSIG = 1

Send = Callable[[str, Any], None]


def _audit(request: dict[str, Any], send: Send) -> dict[str, Any]:
    options = AuditOptions.model_validate(request["options"])
    report = audit(request["model"], options, progress=lambda *step: send("progress", step))
    Path(request["report"]).write_text(report.model_dump_json(), encoding="utf-8")
    return {
        "verdict": report.verdict,
        "error": report.error,
        "summary": report.summary,
        "exit_status": 0 if evaluate(report, Policy.model_validate(request["policy"])).passed else 1,
    }


def _devices(request: dict[str, Any], send: Send) -> list[dict[str, Any]]:
    from halfcheck.service.audit.devices import list_devices

    return [device.model_dump(mode="json") for device in list_devices()]


def _yield_to_worker() -> None:
    """Die with the worker, and leave it the processor and the memory to stay responsive."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):  # Some containers forbid it.
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.nice(5)


def main() -> None:
    _yield_to_worker()
    dedicate_process()
    # Native libraries print to stdout, so messages get a descriptor of their own.
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(kind: str, content: Any) -> None:
        print(json.dumps([kind, content]), file=messages, flush=True)

    request = json.load(sys.stdin)
    task = _audit if request["task"] == "audit" else _devices
    try:
        send("result", task(request, send))
    except HalfcheckError as error:
        if getattr(error.__cause__, "errno", None) in DISK_FULL_ERRNOS:
            send("outage", str(error.__cause__))  # The worker's trouble, not the model's.
        else:
            send("failure", [str(error), error.exit_status])
    except MemoryError:
        send("failure", ["The audit asked for more memory than the worker has.", 3])
    except OSError as error:
        send("outage", str(error))
    except Exception as error:
        traceback.print_exc()
        cause = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
        send("failure", [f"The audit stopped on an internal error, which the worker has logged: {cause}", 3])


if __name__ == "__main__":
    main()
