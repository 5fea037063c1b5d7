"""Starts a zygote: as a new interpreter, or as a fork of a process that has already imported torch."""

import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from etsuite.workers.loading import search_path
from etsuite.workers.log import LOG_FILE

# Run by its path. `-m` would put frames without a file on every stack, and for each of those `inspect.stack`, which
# partitioners call, searches all loaded modules.
_ZYGOTE = Path(__file__).with_name("zygote.py")
# One thread: sums then come out the same under any -n, and the zygote is safe to fork.
_ENV = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
_ENV |= {"PYTHONHASHSEED": "0"}  # passes iterate over sets, so a program's bytes would differ from run to run


@dataclass(frozen=True)
class Kind:
    """What is settled once a zygote has imported torch."""

    env: Mapping[str, str]
    stock: bool
    quantized: bool


@dataclass
class Zygote:
    process: Any  # a Popen, or a _Fork
    control: Connection
    lifeline: int
    scratch: Path


_spares: list[tuple[Kind, Zygote]] = []


def environment(flow_env: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **_ENV, "PATH": search_path(), **flow_env}


def launch(kind: Kind) -> Zygote:
    if _spares and _spares[0][0] == kind:
        return _spares.pop(0)[1]
    scratch = Path(tempfile.mkdtemp(prefix="etsuite-"))
    (control, theirs), (their_lifeline, lifeline) = Pipe(), os.pipe()
    with (scratch / LOG_FILE).open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", _ZYGOTE, str(theirs.fileno()), str(their_lifeline), scratch],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=(theirs.fileno(), their_lifeline),
            env=environment({"TMPDIR": str(scratch), **kind.env}),
            start_new_session=True,  # Ctrl-C is for pytest, which then decides
        )
    theirs.close()
    os.close(their_lifeline)
    return Zygote(process, control, lifeline, scratch)


def fork_spare(kind: Kind) -> None:
    """Fork a zygote for a later `launch`. This process must have the `environment` of that kind, and no backend."""
    scratch = Path(tempfile.mkdtemp(prefix="etsuite-"))
    (control, theirs), (their_lifeline, lifeline) = Pipe(), os.pipe()
    log = os.open(scratch / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    spare = Zygote(None, control, lifeline, scratch)
    _spares.append((kind, spare))
    if pid := os.fork():
        spare.process = _Fork(pid)
        theirs.close()
        os.close(their_lifeline)
        os.close(log)
        return
    try:
        from etsuite.workers import zygote

        os.setsid()
        for _, other in _spares:  # a lifeline ends only when no process holds it
            other.control.close()
            os.close(other.lifeline)
        for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
            os.dup2(source, target)
        os.environ["TMPDIR"] = tempfile.tempdir = kind.env.get("TMPDIR", str(scratch))
        zygote.main(theirs, their_lifeline, scratch)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Fork:
    """As much of a Popen as a supervisor uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, options)
            self._status = status if pid else None
        return self._status

    def wait(self) -> None:
        self.poll(0)
