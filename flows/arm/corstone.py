"""Arm's Corstone simulators (FVPs), running a semihosting build of ExecuTorch's Arm runner.

Untried on a real simulator: the options are those that ExecuTorch's own Arm tests pass.
"""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from etsuite.flow.command import Call, CommandRunner
from etsuite.flow.definition import Requirement, Trial
from etsuite.flow.progress import Stop
from etsuite.flows.arm.lowering import ETHOS_U
from etsuite.flows.arm.runner import REFERENCE_MODEL, ArmRunner, EthosURunner, target_of
from etsuite.reports.results.record import Evidence, Result

_MAX_COMMAND_LINE = 256  # the simulator silently cuts off the rest
_FAULT = r"^[EF][: ]|Hard fault|Assertion"  # it exits with 0 whatever happened to the program
_OUT_OF_TIME = "CPU time has been exceeded"
_MISSING_KERNEL = re.compile(r"Missing operator: \[\d+\] (\S+)")


@dataclass(frozen=True)
class Board:
    """Each simulator has its own names for the same components."""

    name: str
    executable: str
    board: str
    cpu: str
    npu: str
    settings: tuple[str, ...] = ()

    @property
    def variable(self) -> str:
        """How the names of its environment variables start."""
        return "ETSUITE_" + re.sub(r"\W", "_", self.name.upper())


CORSTONE_300 = Board("Corstone-300", "FVP_Corstone_SSE-300_Ethos-U55", board="mps3_board", cpu="cpu0", npu="ethosu")
CORSTONE_300_U65 = replace(CORSTONE_300, name="Corstone-300 U65", executable="FVP_Corstone_SSE-300_Ethos-U65")
CORSTONE_320 = Board(
    "Corstone-320",
    "FVP_Corstone_SSE-320",
    board="mps4_board",
    cpu="mps4_board.subsystem.cpu0",
    npu="mps4_board.subsystem.ethosu",
    settings=(
        "vis_hdlcd.disable_visualisation=1",
        "mps4_board.uart0.unbuffered_output=1",
        "mps4_board.uart0.shutdown_on_eot=1",
    ),
)


@dataclass(frozen=True)
class Corstone:
    """Runs a program on a simulator, once its TOSA graphs and CPU kernels have run on this machine.

    A program that fails there is then reported in the same words as without a simulator, so that the same
    expectations hold. The emulator has no say: only the simulator runs Vela's output.
    """

    board: Board
    elf: Path
    executable: str
    evidence: Evidence = "emulator"

    @property
    def name(self) -> str:
        return self.board.name

    def requirements(self) -> list[Requirement]:
        variable = self.board.variable
        return [
            Requirement(f"the runner {self.elf}", f"correct or unset {variable}_ELF", self.elf.is_file),
            Requirement(
                f"the simulator {self.executable}",
                f"put it on PATH, or set {variable}_FVP to its path",
                lambda: shutil.which(self.executable) is not None,
            ),
        ]

    def unavailable(self, trial: Trial) -> str | None:
        return None  # `run` says so, since even a program that the simulator cannot take may fail on this machine

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        if not trial.is_shipped:
            self._run_on_this_machine(trial, samples)
        simulator = _Simulator(partial(self._command, trial), failure=_FAULT)
        try:
            if reason := simulator.unavailable(trial):
                raise Stop("lowered", reason)
            return simulator.run(trial, samples)
        except Stop as stop:
            if stop.verdict == "lowered":
                trial.note_execution(evidence="none", runner="")
            raise

    def step_for(self, result: Result) -> Callable[..., Any]:
        """A script cannot hold the simulator, so it runs the program as the flow does without one."""
        return ArmRunner().step_for(result)

    def _run_on_this_machine(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> None:
        on_simulator = trial.execution
        trial.note_execution(evidence="reference", runner=REFERENCE_MODEL)
        EthosURunner("reference").run(trial, samples)
        trial.execution, trial.result.eager_ops = on_simulator, []

    def _command(self, trial: Trial, call: Call) -> list[str]:
        inputs = "".join(f" -i {path.name}" for path in call.inputs)
        line = f"executor_runner -m {call.program.name} -o {call.output.name}{inputs}"
        if len(line) > _MAX_COMMAND_LINE:
            raise Stop("lowered", f"the simulator's command line has no room for {len(call.inputs)} inputs")
        board, cpu, npu = self.board.board, self.board.cpu, self.board.npu
        settings = [
            f"{npu}.extra_args='--fast'",
            f"{board}.visualisation.disable-visualisation=1",
            f"{board}.telnetterminal0.start_telnet=0",
            f"{board}.uart0.out_file='-'",
            f"{cpu}.semihosting-enable=1",
            f"{cpu}.semihosting-stack_base=0",
            f"{cpu}.semihosting-heap_limit=0",
            f"{cpu}.semihosting-cwd={call.folder}",
            f"{cpu}.semihosting-cmd_line='{line}'",
            *self.board.settings,
        ]
        if any(delegate.backend_id == ETHOS_U for delegate in trial.delegates):
            settings.append(f"{npu}.num_macs={target_of(trial).rpartition('-')[2]}")
        options = [part for setting in settings for part in ("-C", setting)]
        return [self.executable, *options, "-a", str(self.elf), "--timelimit", str(math.ceil(trial.time_limit))]


class _Simulator(CommandRunner):
    def judge_ending(self, name: str, status: int, printed: str) -> None:
        if _OUT_OF_TIME in printed:
            raise Stop("timeout", "the simulator reached the case's time limit")
        if missing := dict.fromkeys(_MISSING_KERNEL.findall(printed)):
            fix = f"add {','.join(missing)} to its --select_ops_list"
            raise Stop("lowered", f"the runner's ELF lacks kernels that the program needs. To fix: {fix}")
        super().judge_ending(name, status, printed)


def from_environment(board: Board) -> Corstone | None:
    """Return the simulator, if the user has named a runner for it."""
    elf = os.environ.get(f"{board.variable}_ELF")
    if not elf:
        return None
    return Corstone(board, Path(elf).absolute(), os.environ.get(f"{board.variable}_FVP") or board.executable)
