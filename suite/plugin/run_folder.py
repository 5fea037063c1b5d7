"""Makes the run's folder, or opens an interrupted one, and keeps other runs out of it."""

import contextlib
import datetime
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError
from etsuite.plugin import provenance
from etsuite.reports.store.files import INFO_FILE, RESULTS_FILE, locked, writing
from etsuite.reports.store.folder import RunWriter, load_info
from etsuite.reports.store.merge import are_alike

_RUNS = "etsuite-runs"


class RunFolder:
    def __init__(self, config: pytest.Config, flows: Sequence[TestFlow]) -> None:
        self._config, self._flows = config, flows
        self._is_new = False
        self.writer = self._resume() if config.option.et_resume else self._begin()

    def _begin(self) -> RunWriter:
        option = self._config.option
        command = shlex.join(["pytest", *map(str, self._config.invocation_params.args)])
        info = provenance.new_run(command, option.et_seed, self._flows)
        info.shard = option.et_shard
        folder = Path(option.et_report_dir) if option.et_report_dir else new_folder()
        with writing(folder):
            self._is_new = not option.et_report_dir or not folder.exists()
        writer = RunWriter(folder, info)
        self._lock(folder)
        return writer

    def _resume(self) -> RunWriter:
        option = self._config.option
        if not option.et_report_dir:
            raise UsageError("--et-resume needs --et-report-dir with the folder of the interrupted run")
        folder = Path(option.et_report_dir)
        self._lock(folder)
        info = load_info(folder)
        if info.complete:
            raise UsageError(f"{folder} holds a complete run, so there is nothing to resume")
        then = {"--et-seed": info.seed, "--et-shard": info.shard, **info.packages}
        now = {"--et-seed": option.et_seed, "--et-shard": option.et_shard, **provenance.packages(self._flows)}
        for name, value in then.items():
            if not are_alike(name, str(now.get(name, value)), str(value)):
                raise UsageError(
                    f"cannot resume {folder}: {name} was {value} and is {now[name]}. It ran: {info.command}"
                )
        return RunWriter.resume(folder)

    def _lock(self, folder: Path) -> None:
        held = contextlib.ExitStack()
        self._config.add_cleanup(held.close)
        held.enter_context(locked(folder))

    def remove_if_unused(self) -> None:
        """With nothing planned and nothing stored, the folder stays free for the corrected command."""
        folder = self.writer.folder
        if self._config.option.et_resume or self.writer.info.plan or self.writer.results:
            return
        for name in (INFO_FILE, RESULTS_FILE):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if self._is_new:
                folder.rmdir()
                if folder.parent.name == _RUNS:
                    folder.parent.rmdir()


def new_folder() -> Path:
    now = datetime.datetime.now(datetime.UTC)
    for attempt in itertools.count(1):
        folder = Path(_RUNS, f"{now:%Y%m%d-%H%M%S}" + (f"-{attempt}" if attempt > 1 else ""))
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder
