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
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import psutil

from etsuite import shortcuts
from etsuite.workers import loading, stack
from etsuite.workers.log import LOG_FILE, tail
from etsuite.workers.old_text import import_old_text

if TYPE_CHECKING:
    from etsuite.reach.tracer import Tracer


def _start_watchdog(control: Connection, lifeline: int, scratch: Path) -> None:
    """It ends the whole session with the supervisor. A thread could not, while a backend hangs holding the GIL."""
    zygote = os.getpid()
    if os.fork():
        return
    try:
        control.close()
        os.read(lifeline, 1)
        with contextlib.suppress(OSError):
            os.kill(zygote, signal.SIGKILL)  # first, so that it forks no more
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.getsid(pid) == zygote and os.getpgid(pid) != zygote:
                    os.killpg(os.getpgid(pid), signal.SIGKILL)
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, scratch: Path, tracer: "Tracer | None") -> None:
    """A worker's life: take a job, announce each stage, send the result."""
    from etsuite.pipeline.execute import execute
    from etsuite.pipeline.root_cause import root_cause

    log = scratch / LOG_FILE
    stack.dump_on_signals(scratch / stack.STACK_FILE)
    loading.limit_runtime_to_one_thread()
    with contextlib.suppress(OSError):  # when memory runs out, Linux should pick the worker and not pytest
        Path("/proc/self/oom_score_adj").write_text("1000")
    while True:
        sys.path[:], cwd, traced, payload = connection.recv()
        os.chdir(cwd)
        os.truncate(log, 0)
        with tracer.job() if tracer and traced else contextlib.nullcontext() as reach:
            try:
                job = cloudpickle.loads(payload)  # which may import the backend
            except Exception as error:
                connection.send(("unreadable", root_cause(error)))
                continue
            result = execute(
                job,
                lambda partial: connection.send(("stage", partial)),
                lambda: tail(log, None),
                attach=lambda name, value: connection.send(("attachment", cloudpickle.dumps((name, value)))),
            )
        if reach:
            connection.send(("reach", reach))
        connection.send(("result", result))


def _fork(control: Connection, scratch: Path, tracer: "Tracer | None") -> int:
    descriptor = reduction.recv_handle(control)
    if pid := os.fork():
        os.setpgid(pid, pid)  # its own group, so that the tools it starts die with it
        os.close(descriptor)
        return pid
    try:
        control.close()
        os.set_inheritable(descriptor, False)
        _serve(Connection(descriptor), scratch, tracer)
    except Exception:
        traceback.print_exc()  # into the log, which the result of the crash holds
    finally:
        os._exit(1)


def main(control: Connection, lifeline: int, scratch: Path) -> None:
    os.set_inheritable(control.fileno(), False)
    _start_watchdog(control, lifeline, scratch)
    # Imports make millions of objects that live for good. Collecting among them is waste, now and in every worker.
    gc.disable()
    sys.path[:], stock, quantized, preload, traced, records, old_text = control.recv()
    if old_text:
        import_old_text(old_text)
    active = loading.load(stock, quantized)
    tracer = None
    if traced is not None:
        from etsuite.reach.tracer import Tracer

        tracer = Tracer(traced)

    def warm_up() -> None:
        # A case will meet the same fault as a preload, and report it with its stage.
        with contextlib.suppress(Exception):
            for flow in cloudpickle.loads(preload):
                control.send(("preloading", flow.name))
                flow.preload(flow)

    if tracer:
        tracer.start(warm_up, records)
    else:
        warm_up()
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    off = [] if stock else shortcuts.unrecognised(quantized)
    control.send(("ready", (active, off)))
    while True:
        request: Any = control.recv()
        if request == "fork":
            control.send(_fork(control, scratch, tracer))
        else:
            control.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the supervisor is gone, and the watchdog cleans up
        main(Connection(int(sys.argv[1])), int(sys.argv[2]), Path(sys.argv[3]))
