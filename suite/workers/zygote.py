"""The process that imports a backend once and forks workers from that state.

It has two links to the supervisor. Requests come over the control socket. The lifeline is a pipe that is never
written: its end tells that the supervisor is gone, even if it was killed.
"""

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

_workers: set[int] = set()


def _die_with_supervisor(lifeline: int, scratch: Path) -> None:
    os.read(lifeline, 1)
    for pid in list(_workers):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _load(stock: bool, quantized: bool, preload: bytes) -> list[str]:
    import torch

    # In this order: the other way round, XNNPACK returns a number for log(NaN).
    import executorch.runtime  # isort: skip
    import executorch.kernels.quantized  # noqa: F401  # isort: skip

    from etsuite import shortcuts

    torch.set_num_threads(1)
    active = [] if stock else shortcuts.install(quantized)
    import etsuite.pipeline.execute  # noqa: F401

    with contextlib.suppress(Exception):  # a case will meet the same fault, and report it with its stage
        for flow in cloudpickle.loads(preload):
            flow.preload(flow)
    return active


def _serve(connection: Connection, log: Path) -> None:
    """A worker's life: take a job, announce each stage, send the result."""
    from etsuite.pipeline.execute import execute
    from etsuite.pipeline.root_cause import root_cause
    from etsuite.workers.log import tail

    with contextlib.suppress(OSError):  # when memory runs out, Linux should pick the worker and not pytest
        Path("/proc/self/oom_score_adj").write_text("1000")
    while True:
        sys.path[:], cwd, payload = connection.recv()
        os.chdir(cwd)
        os.truncate(log, 0)
        try:
            job = cloudpickle.loads(payload)
        except Exception as error:
            connection.send(("unreadable", root_cause(error)))
            continue
        result = execute(
            job,
            lambda partial: connection.send(("stage", partial)),
            lambda: tail(log, None),
            attach=lambda name, value: connection.send(("attachment", cloudpickle.dumps((name, value)))),
        )
        connection.send(("result", result))


def _fork(control: Connection, log: Path) -> int:
    descriptor = reduction.recv_handle(control)
    if pid := os.fork():
        _workers.add(pid)
        os.setpgid(pid, pid)  # its own group, so that the tools it starts die with it
        os.close(descriptor)
        return pid
    try:
        control.close()
        os.set_inheritable(descriptor, False)
        _serve(Connection(descriptor), log)
    finally:
        os._exit(1)


def main(control_fd: int, lifeline: int, scratch: Path) -> None:
    threading.Thread(target=_die_with_supervisor, args=(lifeline, scratch), daemon=True).start()
    control = Connection(control_fd)
    os.set_inheritable(control_fd, False)
    # Imports make millions of objects that live for good. Collecting among them is waste, now and in every worker.
    gc.disable()
    sys.path[:], *options = control.recv()
    active = _load(*options)
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    control.send(active)
    while True:
        request: Any = control.recv()
        if request == "fork":
            control.send(_fork(control, scratch / "output.log"))
        else:
            control.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
            _workers.discard(request)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    except (EOFError, ConnectionError):
        threading.Event().wait()  # the supervisor is gone, and the lifeline's thread is cleaning up
