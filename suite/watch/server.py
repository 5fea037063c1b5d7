"""The process that stays. It imports torch and ExecuTorch's core, and forks a run for each save.

It never imports the backend itself, so each run imports that afresh, with its operators and caches. Should any file
that it did import change, the backend's or not, it replaces itself with a new `etsuite watch`.
"""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import msgspec

from etsuite.reach import files
from etsuite.reach.checks import key_of_test
from etsuite.reach.store import copy_parts
from etsuite.reports.results.record import Key, ReportError
from etsuite.reports.results.text import count, printable, some
from etsuite.reports.store.folder import load_run, save_run
from etsuite.watch.state import Watch, save, take
from etsuite.workers import loading

_POLL, _POLL_DURING_RUN = 0.2, 0.6
_SETTLE = 0.05  # an editor's save is several steps
_INTERRUPTED, _USAGE = 2, 4
_ENDINGS = {0: "nothing unexpected", 1: "FAILED", 5: "NOT CHECKED"}

Stamps = dict[Path, files.Stamp]


class Server:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._progress = watch, watch.progress
        self._kept: Stamps = {}  # of the files that this process has imported
        self._outside: set[Path] = set()  # files beyond the backend's packages that runs have depended on
        self._imports = files.Imports()
        self._child = 0

    def serve(self) -> NoReturn:
        self._load()
        while True:
            stamps = self._settled_stamps()
            if stale := _differing(self._kept, _stamps(self._kept)):
                self._restart(stale)
            edited = self._run(stamps) or self._wait_for_save(stamps)
            _say(f"saved: {some(path.name for path in edited)}")

    def _load(self) -> None:
        _say("importing torch and ExecuTorch")
        started, failure = self._watch.started, ""
        data = files.core_data_files().values()
        files.drop_doubtful_bytecode(files.backend_files(self._watch.packages).values())
        broken: list[Path] = []
        gc.disable()
        try:
            with _silenced():
                _import_core(self._watch)
        except Exception as error:
            failure = traceback.format_exc()
            names = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            broken = [Path(name) for name in (*names, getattr(error, "filename", None)) if name]
        gc.freeze()
        gc.enable()
        imported = self._imports.take()
        self._outside = {path for module, path in imported.items() if files.is_hashed(module, path)}
        self._outside.update(data, broken, map(Path, self._watch.flow_files))
        self._kept = _stamps([*imported.values(), *self._outside])
        if saved_meanwhile := _saved_since(self._kept, started):
            self._restart(saved_meanwhile)
        if failure:
            print(failure)
            _say("ExecuTorch's core cannot be imported. Waiting for a save")
            self._restart(self._wait_for_save(self._look()))

    def _restart(self, stale: list[Path]) -> NoReturn:
        _say(f"restarting, since {some(path.name for path in stale)} cannot be imported again otherwise")
        files.drop_doubtful_bytecode(stale)
        env = {name: value for name, value in (os.environ | self._watch.replaced_env).items() if value is not None}
        os.execve(self._watch.command[0], self._watch.command, env | save(self._watch))

    def _look(self) -> Stamps:
        return _stamps([*files.backend_files(self._watch.packages).values(), *self._outside])

    def _settled_stamps(self) -> Stamps:
        before, now = None, self._look()
        while before != now:
            time.sleep(_SETTLE)
            before, now = now, self._look()
        return now

    def _wait_for_save(self, stamps: Stamps) -> list[Path]:
        while not (edited := _differing(stamps, self._look())):
            time.sleep(_POLL)
        return edited

    def _run(self, stamps: Stamps) -> list[Path]:
        """Returns the files whose saving cut it short. `stamps` gains the files that the run turns out to use."""
        from etsuite.watch.run import run_in_fork

        self._progress.runs += 1
        folder = Path(self._progress.folder, str(self._progress.runs))
        used = Path(self._progress.folder, "files.json")
        used.unlink(missing_ok=True)
        if not self._progress.recorded:
            _say("recording which lines each case reaches. Next time, --changed RUN skips this")
        started = time.time_ns()
        self._child = run_in_fork(self._watch, folder, used, self._imports)
        ended = 0
        while not ended:
            time.sleep(_POLL_DURING_RUN)
            ended, status = os.waitpid(self._child, os.WNOHANG)
            self._child = 0 if ended else self._child
            edited = []
            if used.exists():
                new = _stamps({*map(Path, msgspec.json.decode(used.read_bytes()))} - stamps.keys())
                used.unlink()
                self._outside.update(new)
                stamps.update(new)
                edited = _saved_since(new, started)
            if edited := edited or _differing(stamps, self._look()):
                self.stop_run()
                shutil.rmtree(folder, ignore_errors=True)
                print()
                _say("a file was saved during that run, so its verdicts do not count")
                return edited
        self._conclude(folder, os.waitstatus_to_exitcode(status))
        return []

    def _conclude(self, folder: Path, code: int) -> None:
        progress = self._progress
        if code == _USAGE and progress.runs == 1:  # no save can fix the command line
            sys.exit(code)
        ending = _ENDINGS.get(code, f"pytest ended with status {code}")
        with contextlib.suppress(ReportError):  # a run that selects nothing has no folder
            run = load_run(folder, lean=True)
            failed = {key_of_test(result) for result in run.results if result.fails_run and result.verdict != "not_run"}
            progress.failed -= {result.key for result in run.results if result.conclusive}
            progress.failed |= failed
            if not progress.recorded and run.info.complete:
                progress.recorded = str(_without(failed, folder))
                ending += f". Each save is now compared with {progress.recorded}"
            elif run.info.warnings:
                ending += f", with {count(len(run.info.warnings), 'warning')}"
        _say(f"{ending}. Waiting for a save; Ctrl-C ends")

    def stop_run(self) -> None:
        """The watchdogs of its zygotes do the rest."""
        if self._child:
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)
            self._child = 0


def _without(failed: set[Key], folder: Path) -> Path:
    """Return a run like that in `folder`, less these cases. As a baseline, the whole run would excuse them."""
    if not failed:
        return folder
    run = load_run(folder)
    run.folder = folder.with_name(f"{folder.name}-without-failures")
    run.results = [result for result in run.results if key_of_test(result) not in failed]
    run.info.plan = {flow: [c for c in cases if (flow, c) not in failed] for flow, cases in run.info.plan.items()}
    save_run(run)
    copy_parts([folder], run.folder)
    return run.folder


def _import_core(watch: Watch) -> None:
    loading.load(watch.stock, watch.quantized)
    from etsuite.pipeline.warm_up import warm_up_core

    warm_up_core()
    for module in ("watch.run", "workers.zygote", "plugin.startup", "plugin.edit_loop", "reports.render.page"):
        importlib.import_module(f"etsuite.{module}")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The imports print warnings that a worker keeps to itself."""
    kept = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _stamps(paths: Iterable[Path]) -> Stamps:
    return {path: files.stamp(path) for path in paths}


def _differing(then: Stamps, now: Stamps) -> list[Path]:
    return sorted(path for path in then.keys() | now.keys() if then.get(path) != now.get(path))


def _saved_since(stamps: Stamps, moment: int) -> list[Path]:
    """For files that were read before they were first looked at."""
    return [path for path, stamp in stamps.items() if stamp and moment <= stamp[0] <= time.time_ns()]


def _say(text: str) -> None:
    print(printable(f"etsuite watch: {text}"), flush=True)


if __name__ == "__main__":
    given = take()
    assert given, "this file is run by `etsuite watch`"
    server = Server(given)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        server.serve()
    except KeyboardInterrupt:
        server.stop_run()
        os._exit(_INTERRUPTED)
