"""Keeps the run's folder, and prints its tables."""

import contextlib
import datetime
import importlib.metadata
import itertools
import pickle
import shlex
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError
from etsuite.plugin import provenance
from etsuite.plugin.messages import Finished, Key, Plan, Refusal, Shared
from etsuite.reports.expectations import Baseline, load_baseline
from etsuite.reports.record import RunInfo
from etsuite.reports.store import INFO_FILE, RESULTS_FILE, Run, RunWriter, load_info, load_run, writing
from etsuite.reports.text import printable

_RUNS = "etsuite-runs"
_CACHE_KEY = "etsuite/durations"


def baseline_for(choice: str | None, flows: Sequence[TestFlow]) -> Baseline:
    if choice is None:
        paths = list(dict.fromkeys(Path(flow.expectations) for flow in flows if flow.expectations))
    else:
        paths = [] if choice.lower() == "none" else [Path(choice)]
    return load_baseline(paths, importlib.metadata.version("executorch"))


class Recorder:
    def __init__(self, config: pytest.Config, flows: Sequence[TestFlow], broken: Mapping[str, str]) -> None:
        self._config, self._flows, self._broken = config, flows, broken
        self._started = time.monotonic()
        self._lock = threading.Lock()  # xdist delivers messages on a thread per worker
        self._channels: list[Any] = []
        self._refusal = ""
        self._run: Run | None = None
        self._writer: RunWriter | None = None
        self._made_folder = False

        option = config.option
        self.shared = Shared(baseline_for(option.et_baseline, flows))
        if option.et_durations:
            earlier = load_run(Path(option.et_durations), lean=True).results
            self.shared.shard_durations = {r.key: r.seconds for r in earlier if r.verdict != "not_run"}
        self.shared.durations = self._remembered_durations() | self.shared.shard_durations
        if not option.collectonly:
            self._writer = self._resume() if option.et_resume else self._begin()
            self.shared.folder = str(self._writer.folder)
        if getattr(option, "maxschedchunk", 0) is None:
            option.maxschedchunk = 2  # cases differ too much in length to be handed out by the hundred

    def _begin(self) -> RunWriter:
        option, now = self._config.option, datetime.datetime.now(datetime.UTC)
        folder = Path(option.et_report_dir) if option.et_report_dir else _new_folder(now)
        with writing(folder):
            self._made_folder = not option.et_report_dir or not folder.exists()
        info = RunInfo(
            started=now.isoformat(timespec="seconds"),
            seed=option.et_seed,
            command=shlex.join(["pytest", *map(str, self._config.invocation_params.args)]),
            host=provenance.host(),
            non_delegating=[flow.name for flow in self._flows if not flow.is_delegated],
            shard=option.et_shard,
        )
        return RunWriter(folder, info)

    def _resume(self) -> RunWriter:
        option = self._config.option
        if not option.et_report_dir:
            raise UsageError("--et-resume needs --et-report-dir with the folder of the interrupted run")
        folder = Path(option.et_report_dir)
        info = load_info(folder)
        if info.complete:
            raise UsageError(f"{folder} holds a complete run, so there is nothing to resume")
        then = {"--et-seed": info.seed, "--et-shard": info.shard, **info.packages}
        now = {"--et-seed": option.et_seed, "--et-shard": option.et_shard, **provenance.packages(self._flows)}
        for name, value in then.items():
            if now.get(name, value) != value:
                raise UsageError(
                    f"cannot resume {folder}: {name} was {value} and is {now[name]}. It ran: {info.command}"
                )
        writer = RunWriter.resume(folder)
        self.shared.finished = {result.key: result for result in writer.results}
        self.shared.selection = info.selection
        return writer

    def receive(self, message: Plan | Finished | Refusal) -> None:
        with self._lock:
            if isinstance(message, Refusal):
                self._refusal = message.message
            elif self._writer and not self._run:
                info = self._writer.info
                if isinstance(message, Plan):
                    info.plan, info.selection = message.cases, message.selection
                    for name, version in message.packages.items():  # remote workers may differ among themselves
                        info.packages[name] = ", ".join(
                            sorted({version, *info.packages.get(name, version).split(", ")})
                        )
                    self._writer.save_info()
                    return
                if not set(message.shortcuts) <= set(info.shortcuts):
                    info.shortcuts = sorted({*info.shortcuts, *message.shortcuts})
                    self._writer.save_info()
                self._writer.add(message.result)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Results do not wait for the end of their test, which may call the runner many times or be killed."""
        channel = node.gateway.newchannel()
        channel.setcallback(lambda data: self.receive(pickle.loads(data)))
        self._channels.append(channel)
        node.workerinput.update(etsuite_channel=channel, etsuite_shared=pickle.dumps(self.shared))

    def pytest_report_header(self) -> list[str]:
        lines = [f"etsuite: flows {', '.join(flow.name for flow in self._flows)}; seed {self._config.option.et_seed}"]
        lines += [f"etsuite: the plugin {name} is broken: {error}" for name, error in self._broken.items()]
        for flow in self._flows:
            lines += [f"etsuite: {flow.name} only lowers without {r.what}. To mend: {r.mend}" for r in flow.missing()]
        return [*map(printable, lines), *(f"etsuite: {note}" for note in self.shared.baseline.notes)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._writer and any(self._writer.info.plan.values()) and not self._refusal:
            with self._lock:
                self._writer.info.seconds += round(time.monotonic() - self._started, 2)
                self._run = self._writer.finish(interrupted=exitstatus == pytest.ExitCode.INTERRUPTED)
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.close()
        if self._refusal:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._run:
            from etsuite.reports.tables import write_tables

            write_tables(self._run)
            self._remember_durations(self._run)
            if exitstatus == pytest.ExitCode.OK and any(result.fails_run for result in self._run.results):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._run:
            from etsuite.reports.tables import terminal_summary

            terminalreporter.write_sep("=", "etsuite")
            width = shutil.get_terminal_size((120, 24)).columns
            terminalreporter.write_line(terminal_summary(self._run, width, self._config.option.verbose > 0))
            terminalreporter.write_line(f"\nResults and tables: {printable(str(self._run.folder))}")

    def pytest_unconfigure(self) -> None:
        if self._refusal:
            self._config.get_terminal_writer().line(f"ERROR: {printable(self._refusal)}", red=True)
        if self._writer and not self._run and not self._config.option.et_resume:
            # Nothing was planned, so the folder stays free for the corrected command.
            for name in (INFO_FILE, RESULTS_FILE):
                (self._writer.folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                if self._made_folder:
                    self._writer.folder.rmdir()
                    if self._writer.folder.parent.name == _RUNS:
                        self._writer.folder.parent.rmdir()

    def _remembered_durations(self) -> dict[Key, float]:
        cache = getattr(self._config, "cache", None)
        stored = cache.get(_CACHE_KEY, {}) if cache else {}
        return {(flow, case): seconds for flow, cases in stored.items() for case, seconds in cases.items()}

    def _remember_durations(self, run: Run) -> None:
        if cache := getattr(self._config, "cache", None):
            stored = cache.get(_CACHE_KEY, {})
            for result in run.results:
                if result.verdict != "not_run":
                    stored.setdefault(result.flow, {})[result.case] = result.seconds
            cache.set(_CACHE_KEY, stored)


def _new_folder(now: datetime.datetime) -> Path:
    for attempt in itertools.count(1):
        folder = Path(_RUNS, f"{now:%Y%m%d-%H%M%S}" + (f"-{attempt}" if attempt > 1 else ""))
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder
