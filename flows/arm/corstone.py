"""Arm's Corstone simulators (FVPs), running a semihosting build of ExecuTorch's Arm runner.

Untried on a real simulator: the options are those that ExecuTorch's own Arm tests pass.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from etsuite.flow.command import Call, CommandRunner
from etsuite.flow.definition import Requirement

_MAX_COMMAND_LINE = 256  # the simulator silently cuts off the rest
_FAULT = r"^[EF][: ]|Hard fault|Assertion"  # it exits with 0 whatever happened to the program


@dataclass(frozen=True)
class Board:
    """Each simulator has its own names for the same components."""

    number: int
    executable: str
    board: str
    cpu: str
    npu: str
    settings: tuple[str, ...] = ()


CORSTONE_300 = Board(300, "FVP_Corstone_SSE-300_Ethos-U55", board="mps3_board", cpu="cpu0", npu="ethosu")
CORSTONE_320 = Board(
    320,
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
    board: Board
    elf: Path
    executable: str
    macs: int = 128  # as in the compile spec's target
    time_limit: float = 300.0  # seconds, after which the simulator ends by itself

    def runner(self) -> CommandRunner:
        return CommandRunner(self.command, evidence="emulator", failure=_FAULT)

    def requirements(self) -> list[Requirement]:
        variable = _variable(self.board)
        return [
            Requirement(f"the runner {self.elf}", f"correct or unset {variable}_ELF", self.elf.is_file),
            Requirement(
                f"the simulator {self.executable}",
                f"put it on PATH, or set {variable}_FVP to its path",
                lambda: shutil.which(self.executable) is not None,
            ),
        ]

    def command(self, call: Call) -> list[str]:
        from etsuite.flow.trial import Stop

        inputs = "".join(f" -i {path.name}" for path in call.inputs)
        line = f"executor_runner -m {call.program.name} -o {call.output.name}{inputs}"
        if len(line) > _MAX_COMMAND_LINE:
            raise Stop("unsupported", f"the simulator's command line has no room for {len(call.inputs)} inputs")
        board, cpu, npu = self.board.board, self.board.cpu, self.board.npu
        settings = [
            f"{npu}.num_macs={self.macs}",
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
        options = [part for setting in settings for part in ("-C", setting)]
        return [self.executable, *options, "-a", str(self.elf), "--timelimit", f"{self.time_limit:.0f}"]


def _variable(board: Board) -> str:
    return f"ETSUITE_CORSTONE_{board.number}"


def from_environment(board: Board) -> Corstone | None:
    """The simulator, if the user has named a runner for it."""
    if not (elf := os.environ.get(f"{_variable(board)}_ELF")):
        return None
    return Corstone(board, Path(elf).absolute(), os.environ.get(f"{_variable(board)}_FVP") or board.executable)
