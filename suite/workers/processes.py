"""Facts about a process, as seen from outside. Asking about one that is gone is no error."""

import contextlib
import signal
import time

import psutil


def alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def wait_for_exit(process: psutil.Process, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while alive(process) and time.monotonic() < deadline:
        time.sleep(0.005)


def children(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return list(process.children(recursive=True))
    return []


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def rss(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def cpu_seconds(process: psutil.Process) -> float:
    """Of the process and all that it has started."""
    total = 0.0
    for member in (process, *children(process)):
        with contextlib.suppress(psutil.Error):
            times = member.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def signal_name(exit_code: int) -> str:
    """The signal that ended a process, or "" if it exited by itself."""
    names = {member.value: member.name for member in signal.Signals}
    return names.get(-exit_code, f"signal {-exit_code}") if exit_code < 0 else ""
