"""One run of pytest, in a fork of the watch's server."""

import importlib
import linecache
import os
import sys
import traceback
from pathlib import Path

import msgspec
import pytest

from etsuite.reach import files
from etsuite.reports.store.files import replace_file
from etsuite.watch.state import Watch
from etsuite.workers.launching import Kind, fork_spare


def run_in_fork(watch: Watch, folder: Path, used: Path, imports: files.Imports) -> int:
    """Returns the fork's process id. It writes the files that it depends on to `used`, whenever it learns of more."""
    if pid := os.fork():
        return pid
    code = int(pytest.ExitCode.INTERNAL_ERROR)
    try:
        importlib.invalidate_caches()
        linecache.clearcache()
        # Before pytest runs a conftest.py, which must not reach a worker here any more than in another run.
        fork_spare(Kind(watch.flow_env, watch.stock, watch.quantized))
        recorded = watch.progress.recorded
        # A second run of a failure would hold its verdict back until a new process had imported torch.
        mode = [f"--et-changed={recorded}", "--et-no-rerun"] if recorded else ["--et-coverage"]
        arguments = [*watch.arguments, *mode, f"--et-report-dir={folder}"]
        code = int(pytest.main(arguments, plugins=[_Plugin(watch, used, imports)]))
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


class _Plugin:
    def __init__(self, watch: Watch, used: Path, imports: files.Imports) -> None:
        self._watch, self._used, self._imports = watch, used.absolute(), imports
        self._paths: set[Path] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if config.getoption("tx", None) or config.option.et_in_process or config.option.et_shard:
            raise pytest.UsageError("etsuite watch has one warm worker: leave out -n, --et-shard and --et-in-process")
        config.option.et_again = self._watch.progress.failed
        self._config = config

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):  # also one that then fails to import
            self._paths.add(collector.path.resolve())

    def pytest_collection_finish(self) -> None:
        if collector := self._config.pluginmanager.get_plugin("etsuite-collector"):
            self._paths.update(collector.edit_loop.paths())
        self._paths.update(p for module, p in self._imports.take().items() if files.is_hashed(module, p))
        replace_file(self._used, [msgspec.json.encode(sorted(map(str, self._paths)))])

    def pytest_sessionfinish(self) -> None:
        """By now a recording knows what its workers have imported."""
        self.pytest_collection_finish()
