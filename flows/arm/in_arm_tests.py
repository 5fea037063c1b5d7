"""Puts the emulator in the place of the Corstone simulators, in ExecuTorch's own Arm tests."""

import importlib
import sys
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from etsuite.flows.arm.emulator.errors import NotModelled
from etsuite.flows.arm.ethos_u import EmulatedDelegate
from etsuite.flows.arm.lowering import ETHOS_U
from etsuite.steps.bridge import NoBridge
from etsuite.steps.delegate_models import Delegate, Execute, registered
from etsuite.steps.running import run_pte

PROPERTY = "ethos_u_emulator_runs"  # of a test's report: how many programs it gave to the emulator
_HELPERS = "executorch.backends.arm.test.runner_utils"
# The NPU that the tests start each simulator with.
_TARGETS = {"corstone-300": "ethos-u55-128", "corstone-300-u65": "ethos-u65-256", "corstone-320": "ethos-u85-128"}
# Arm's usual runner has only these kernels, so that a test fails if anything else is left on the CPU.
_USUAL_KERNELS = (
    "quantized_decomposed::quantize_per_tensor",
    "quantized_decomposed::dequantize_per_tensor",
    "executorch_prim::",
)


class StandIn:
    """A pytest plugin. It replaces the functions by which those tests find a simulator, and run a program on it."""

    def __init__(self) -> None:
        try:
            import executorch.runtime  # isort: skip  # first, or some kernels are registered wrongly
            import executorch.kernels.quantized  # noqa: F401  # isort: skip

            helpers = importlib.import_module(_HELPERS)
            registered(ETHOS_U)
        except ImportError as error:
            raise pytest.UsageError(f"--et-corstone needs the helpers of ExecuTorch's Arm tests: {error}") from None
        except NoBridge as error:
            raise pytest.UsageError(f"--et-corstone cannot run programs, since {error}") from None
        self._folder = tempfile.TemporaryDirectory()
        self._usual_runner, self._portable_runner = Path(self._folder.name, "usual"), Path(self._folder.name, "all")
        self._usual_runner.touch()
        self._portable_runner.touch()
        self._runs = self._total = 0
        self._real_elf_path, self._real_run = helpers.get_elf_path, helpers.run_corstone
        self._patches = pytest.MonkeyPatch()
        self._replace(helpers, "corstone300_installed", lambda: True)
        self._replace(helpers, "corstone300_u65_installed", lambda: True)
        self._replace(helpers, "corstone320_installed", lambda: True)
        self._replace(helpers, "get_elf_path", self._elf_path)
        self._replace(helpers, "run_corstone", self._run)

    def _replace(self, helpers: Any, name: str, function: Any) -> None:
        """Replace a helper, also in the modules that have imported it already."""
        original = getattr(helpers, name)
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("executorch.") and vars(module).get(name) is original:
                self._patches.setattr(module, name, function)

    def _elf_path(self, target_board: str, use_portable_ops: bool = False, *more: Any, **options: Any) -> str:
        if target_board not in _TARGETS:
            return str(self._real_elf_path(target_board, use_portable_ops, *more, **options))
        return str(self._portable_runner if use_portable_ops else self._usual_runner)

    def _run(self, program: Any, inputs: Sequence[Any], folder: Any, board: str, elf: Any, *more: Any) -> Any:
        if board not in _TARGETS:
            return self._real_run(program, inputs, folder, board, elf, *more)
        self._runs += 1
        if Path(elf) == self._usual_runner:
            _require_usual_kernels(program)

        def load(delegate: Delegate) -> Execute:
            emulated = EmulatedDelegate(delegate)
            if str(emulated.blob.target) != _TARGETS[board]:
                raise RuntimeError(f"the program is for {emulated.blob.target}, and {board} has {_TARGETS[board]}")
            return emulated

        try:
            with registered(ETHOS_U).serving(load):
                (outputs,) = run_pte(program.buffer, [list(map(_as_saved, inputs))])
        except NotModelled as error:
            pytest.skip(f"etsuite's Ethos-U emulator does not model {error}")
        return tuple(output.contiguous() for output in outputs)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._runs = 0
        try:
            return (yield)
        finally:
            if self._runs:
                item.user_properties.append((PROPERTY, self._runs))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._total += report.when == "call" and PROPERTY in dict(report.user_properties)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.line(f"Tests that ran on etsuite's Ethos-U emulator, and not on a simulator: {self._total}")

    def pytest_unconfigure(self) -> None:
        self._patches.undo()
        self._folder.cleanup()


def _require_usual_kernels(program: Any) -> None:
    plans = program.executorch_program.execution_plan
    others = sorted({op.name for plan in plans for op in plan.operators if not op.name.startswith(_USUAL_KERNELS)})
    if others:
        raise RuntimeError(f"Missing operator: without use_portable_ops, Arm's runner has no {', '.join(others)}")


def _as_saved(value: Any) -> Any:
    """The tests save a tensor for the simulator in contiguous order, unless it is channels_last."""
    import torch

    if not isinstance(value, torch.Tensor):
        return value
    is_channels_last = value.dim_order() in ((0, 2, 3, 1), (0, 2, 3, 4, 1)) and not value.is_contiguous()
    return value.detach().clone() if is_channels_last else value.detach().contiguous()
