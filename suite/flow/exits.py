"""Keeps the code of users and vendors from ending this process with status 0.

`sys.exit` raises an exception, which `users_code` catches. The ways that raise nothing are `os._exit`, the `exit`
of the C library and `os.exec*`.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

USAGE = 4  # the exit status for wrong usage
ONLY_IN_A_SCRIPT = 'To fix: put what only a script should do under `if __name__ == "__main__":`'

replace_process = os.execve  # for etsuite's own use, since a guard refuses `os.execve`
_real_exit = os._exit


@dataclass
class Guard:
    process: int  # a fork may end as it likes
    stderr: int  # a copy, since pytest captures the original
    status: int = USAGE  # the verdict, once there is one
    is_over: bool = False


_guard: Guard | None = None


@contextlib.contextmanager
def guarding_exit() -> Iterator[Guard]:
    """Turn an early end of the process into wrong usage. Set the guard's `status` before the block ends.

    If that is not 0, no `atexit` function can make it 0 afterwards.
    """
    global _guard
    outer, guard = _guard, Guard(os.getpid(), os.dup(2))
    originals = {name: getattr(os, name) for name in ("_exit", "execv", "execve")}
    _guard = guard
    vars(os).update(_exit=_exit, execv=_exec, execve=_exec)
    try:
        with _watching_native_exit(guard):
            yield guard
    finally:
        _guard = outer
        vars(os).update(originals)
        os.close(guard.stderr)
        atexit.unregister(_hold_status)
        atexit.register(_hold_status, guard)  # the last to be registered runs first


def _hold_status(guard: Guard) -> None:
    global _guard
    _guard = guard
    vars(os).update(_exit=_exit)


def _exit(status: int) -> NoReturn:
    if _guard is None or _guard.process != os.getpid() or status % 256:
        _real_exit(status)
    if _guard.is_over:
        _real_exit(_guard.status)
    _stop(_guard, f"os._exit({status})")


def _exec(path: str, arguments: Sequence[str], env: Mapping[str, str] | None = None) -> NoReturn:
    """Allow only a restart of the same command, as for a new library path."""
    own = sys.argv[1:]
    is_restart = list(arguments[len(arguments) - len(own) :]) == own
    if _guard and _guard.process == os.getpid() and not is_restart:
        _stop(_guard, f"os.exec on {os.path.basename(arguments[0])}")
    replace_process(path, list(arguments), os.environ if env is None else env)


@contextlib.contextmanager
def _watching_native_exit(guard: Guard) -> Iterator[None]:
    def on_exit(_: Any) -> None:
        if not guard.is_over and guard.process == os.getpid():
            _stop(guard, "exit() in native code")

    libc, handler = ctypes.CDLL(None), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(on_exit)
    libc["__cxa_atexit"](handler, None, handler)
    try:
        yield
    finally:
        # The handler must not outlive Python, and the only way to remove one is to have it run.
        guard.is_over = True
        libc["__cxa_finalize"](handler)


def _stop(guard: Guard, call: str) -> NoReturn:
    callers = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    caller = next(frame for frame in reversed(callers) if not frame.filename.startswith("<"))
    message = (
        f"error: {caller.filename}:{caller.lineno} called {call} before etsuite had finished. {ONLY_IN_A_SCRIPT}\n"
    )
    os.write(guard.stderr, message.encode(errors="replace"))
    _real_exit(USAGE)
