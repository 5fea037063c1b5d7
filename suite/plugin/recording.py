"""Stores what the executing processes report, settles the exit code, and prints the run's tables."""

import contextlib
import importlib.metadata
import itertools
import os
import pickle
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import describe_need
from etsuite.plugin.messages import Finished, LeftOut, Message, Plan, Refusal, Shared, TestEnded, TestStarted, call_id
from etsuite.plugin.options import runs_tests
from etsuite.plugin.provenance import version_notes
from etsuite.plugin.run_folder import RunFolder
from etsuite.reports.baseline.accepted import Baseline, choose_baseline, load_baseline
from etsuite.reports.results.record import Key, ReportError, Result
from etsuite.reports.results.text import printable, some
from etsuite.reports.store.files import PAGE_FILE
from etsuite.reports.store.folder import Run, RunWriter, load_run

if TYPE_CHECKING:
    from etsuite.reach.selection import Choice
    from etsuite.reach.store import PartWriter, Reached

_CACHE_KEY = "etsuite/durations"
_IN_PROCESS = (
    "--et-in-process: no time or memory limit, no second run of a failure, and a crash ends pytest.",
    "Cases share one process, with every flow's env, so one can change another's result.",
)
_PDB_HINT = "--pdb cannot enter a worker. To stop in the backend, add --et-in-process"


def baseline_for(choice: str | None, flows: Sequence[TestFlow]) -> Baseline:
    """Load what `--et-baseline` names, or else the flows' own expectations."""
    if choice is not None and choice.lower() == "none":
        return Baseline()
    version = importlib.metadata.version("executorch")
    given = None if choice is None else load_baseline([Path(choice)], version, given_by_user=True)
    return choose_baseline(given, (Path(flow.expectations) for flow in flows if flow.expectations), version)


class Recorder:
    def __init__(self, config: pytest.Config, flows: Sequence[TestFlow], broken: Mapping[str, str]) -> None:
        self._config, self._flows, self._broken = config, flows, broken
        self._started = time.monotonic()
        self._lock = threading.Lock()  # xdist delivers messages on a thread per worker
        self._channels: list[Any] = []
        self._refusal = self._write_error = ""
        self._collection_failed = self._is_over = False
        self._started_tests: set[Key] = set()
        self._running_tests: set[Key] = set()
        self._left_out: set[Key] = set()
        self._run: Run | None = None
        self._choice: Choice | None = None
        self._unchecked: list[str] = []  # the changes that no case of --et-changed has checked
        self._parts: dict[str, PartWriter] = {}

        option = config.option
        self.shared = Shared(baseline_for(option.et_baseline, flows))
        if option.et_changed is not None:
            self._load_recording(option.et_changed)
        self.shared.baseline.seed = option.et_seed
        if option.et_durations:
            earlier = load_run(Path(option.et_durations), lean=True).results
            self.shared.shard_durations = {r.key: r.seconds for r in earlier if r.verdict != "not_run"}
        self.shared.durations = self._remembered_durations() | self.shared.shard_durations
        self._folder = RunFolder(config, flows) if runs_tests(config) else None
        if self._folder:
            writer = self._folder.writer
            self.shared.folder, self.shared.selection = str(writer.folder), writer.info.selection
            self.shared.baseline.folder = str(writer.folder)
            self.shared.finished = {result.key: result for result in writer.results}
        if getattr(option, "maxschedchunk", 0) is None:
            option.maxschedchunk = 2  # cases differ too much in length to be handed out by the hundred

    def _load_recording(self, folder: str) -> None:
        from etsuite.reach.selection import Recording

        self.shared.recording = Recording.load(Path(folder), [flow.name for flow in self._flows])
        if self._config.option.et_baseline is None:
            self.shared.baseline = baseline_for(os.path.abspath(folder), self._flows)

    def receive(self, message: Message) -> None:
        with self._lock:
            if isinstance(message, Plan) and message.choice and not self._choice:
                self._show_choice(message.choice)
            if isinstance(message, Refusal):
                self._refusal = message.message
            elif self._folder and not self._is_over:
                try:
                    self._store(self._folder.writer, message)
                except ReportError as error:  # not the fault of the test that is running
                    self._write_error = str(error)

    def _show_choice(self, choice: "Choice") -> None:
        self._choice = choice
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line("")
            for line in choice.lines:
                reporter.write_line(printable(f"etsuite: {line}"))
            for line in choice.warnings:
                reporter.write_line(printable(f"etsuite: warning: {line}"), yellow=True)
            if not choice.cases:
                ending = "so the changes are NOT CHECKED" if choice.warnings else "since no change can affect one"
                reporter.write_line(f"etsuite: no case is selected, {ending}", bold=True)

    def _store_lines(self, folder: Path, reached: "Reached") -> None:
        from etsuite.reach.store import PartWriter

        if reached.start:
            self._parts[reached.part] = PartWriter(folder, reached)
        if reached.part in self._parts:  # or its first write has failed
            self._parts[reached.part].add(reached)

    def _store(self, writer: RunWriter, message: Message) -> None:
        info = writer.info
        if isinstance(message, Plan):
            info.plan, info.selection = message.cases, message.selection
            info.deselected, info.narrowed_by = message.deselected, message.narrowed_by
            warnings = message.choice.warnings if message.choice else self.shared.baseline.check_plan(message.cases)
            info.warnings = list(dict.fromkeys([*info.warnings, *warnings]))
            for name, version in message.packages.items():  # remote workers may differ among themselves
                info.packages[name] = ", ".join(sorted({version, *info.packages.get(name, version).split(", ")}))
            writer.save_info()
        elif isinstance(message, Finished):
            writer.add(message.result)
            if message.reached:
                self._store_lines(writer.folder, message.reached)
            if not set(message.shortcuts) <= set(info.shortcuts) or not set(message.warnings) <= set(info.warnings):
                info.shortcuts = sorted({*info.shortcuts, *message.shortcuts})
                info.warnings = list(dict.fromkeys([*info.warnings, *message.warnings]))
                writer.save_info()
        elif isinstance(message, TestStarted):
            self._running_tests.add(message.key)
            if message.key in self._started_tests:  # a retry, which may make fewer calls than the attempt before it
                writer.forget(set(_stored_calls(writer, message.key)) - set(self.shared.finished))
            self._started_tests.add(message.key)
        elif isinstance(message, LeftOut):
            self._left_out.add(message.key)
        elif isinstance(message, TestEnded):
            self._running_tests.discard(message.key)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Results do not wait for the end of their test, which may call the runner many times or be killed."""
        channel = node.gateway.newchannel()
        channel.setcallback(lambda data: self.receive(pickle.loads(data)))
        self._channels.append(channel)
        node.workerinput.update(etsuite_channel=channel, etsuite_shared=pickle.dumps(self.shared))

    def pytest_report_header(self) -> list[str]:
        option = self._config.option
        lines = [f"flows {', '.join(flow.name for flow in self._flows)}; seed {option.et_seed}"]
        lines += [f"the plugin {name} is broken: {error}" for name, error in self._broken.items()]
        lines += version_notes(option.et_stock, any(flow.quantize for flow in self._flows))
        for flow in self._flows:
            lines += [f"{flow.name} only lowers: to run, it {describe_need(need)}" for need in flow.missing()]
        if option.et_in_process:
            lines += _IN_PROCESS
        elif option.usepdb:
            lines.append(_PDB_HINT)
        return [printable(f"etsuite: {line}") for line in (*lines, *self.shared.baseline.notes)]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """The tests of a file that fails to import are in no plan, yet the run lacks them."""
        self._collection_failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        if self._write_error:
            pytest.exit("the results cannot be stored")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._folder and self._folder.writer.info.plan and not self._refusal:
            try:
                self._finish(self._folder.writer, exitstatus)
            except ReportError as error:
                self._write_error = str(error)
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.close()
        session.exitstatus = self._exit_status(exitstatus)
        if self._choice and self._folder and session.exitstatus == pytest.ExitCode.OK:
            self._unchecked = self._run.info.unchecked_changes if self._run else self._choice.checks.unchecked(None)
            if self._unchecked:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _finish(self, writer: RunWriter, exitstatus: int) -> None:
        from_outside = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        with self._lock:
            self._is_over = True
            writer.info.seconds += round(time.monotonic() - self._started, 2)
            for flow, case in sorted(self._running_tests):  # each may have had more calls to make
                unreached = call_id(case, len(_stored_calls(writer, (flow, case))) + 1)
                writer.add(Result(case=unreached, flow=flow, verdict="not_run", message="the test was cut short"))
            self._drop_left_out(writer)
            so_far = Run(writer.folder, writer.info, writer.results)
            if self._choice:
                writer.info.edits = self._choice.places
                writer.info.unchecked_changes = self._choice.checks.unchecked(so_far)
            if not self.shared.recording:  # --et-changed says itself what it leaves unchecked
                writer.info.gaps = self.shared.baseline.gaps(so_far, [flow.name for flow in self._flows])
            self._run = writer.finish(interrupted=from_outside or self._collection_failed)
        self._write_reports(self._run)
        self._remember_durations(self._run)

    def _write_reports(self, run: Run) -> None:
        from etsuite.reports.baseline.diff import diff_against
        from etsuite.reports.render.page import write_reports

        baseline, diff = self.shared.baseline, None
        # Under --et-changed, the recorded text also decides what is new, and changes.md says what changed.
        if baseline.given_by_user and not self.shared.recording:
            diff = diff_against(baseline, run, [flow.name for flow in self._flows])
        write_reports(run, diff)

    def _drop_left_out(self, writer: RunWriter) -> None:
        """Record the cases that the time left out as `-k` would have. A resumed run may have a result for some."""
        info, left_out = writer.info, self._left_out - {result.key for result in writer.results}
        info.plan = {
            flow: [case for case in cases if (flow, case) not in left_out] for flow, cases in info.plan.items()
        }
        info.deselected = [*info.deselected, *sorted({case for _, case in left_out} - set(info.deselected))]
        info.left_out = len(left_out)

    def _exit_status(self, status: int) -> int:
        """Settle the exit status. 0 says that all that was planned has run, and is stored, and checked something."""
        if self._refusal:
            return pytest.ExitCode.USAGE_ERROR
        nothing_failed = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if self._choice and not self._choice.cases and nothing_failed:
            return pytest.ExitCode.OK
        if self._run and status == pytest.ExitCode.NO_TESTS_COLLECTED:  # there are more shards than cases
            status = pytest.ExitCode.OK
        if status != pytest.ExitCode.OK or not self._folder:
            return status
        if self._write_error or not self._run or not self._run.info.complete:
            return pytest.ExitCode.INTERRUPTED
        results, info = self._run.results, self._run.info
        if info.gaps or any(result.fails_run for result in results):
            return pytest.ExitCode.TESTS_FAILED
        if not info.is_one_of_several and not any(result.conclusive for result in results):
            return pytest.ExitCode.NO_TESTS_COLLECTED
        return status

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._run:
            from etsuite.reports.render.edit_summary import share_that_ran
            from etsuite.reports.render.terminal import terminal_summary

            terminalreporter.write_sep("=", "etsuite")
            width = shutil.get_terminal_size((120, 24)).columns
            terminalreporter.write_line(terminal_summary(self._run, width, self._config.option.verbose > 0))
            if self._config.option.et_minutes:
                terminalreporter.write_line(share_that_ran(self._run))
            terminalreporter.write_line(f"Results and tables: {printable(str(self._run.folder))}")
            terminalreporter.write_line(f"Report: {printable(str(self._run.folder / PAGE_FILE))}")

    def pytest_unconfigure(self) -> None:
        errors = [self._refusal] if self._refusal else []
        if self._write_error:
            errors.append(f"{self._write_error} What was stored is kept, and --et-resume can finish the run.")
        for error in errors:
            self._config.get_terminal_writer().line(f"ERROR: {printable(error)}", red=True)
        if self._unchecked:
            line = f"NOT CHECKED: {some(self._unchecked, 3)}. To fix: add a case that comes there, and passes."
            self._config.get_terminal_writer().line(printable(line), yellow=True)
        if self._folder:
            self._folder.remove_if_unused()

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


def _stored_calls(writer: RunWriter, test: Key) -> list[Key]:
    stored = {result.key for result in writer.results}
    calls = ((test[0], call_id(test[1], number)) for number in itertools.count(1))
    return list(itertools.takewhile(stored.__contains__, calls))
