"""A runner for programs that execute somewhere else: on a board, over adb or ssh, or in a simulator."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import Trial
from etsuite.flow.progress import Stop
from etsuite.reports.results.record import Evidence
from etsuite.steps.delegate_models import tensor_from_bytes
from etsuite.steps.running import DATA_FILE

if TYPE_CHECKING:
    import torch

_PLACEHOLDER = re.compile(r"\{(folder|program|data|inputs|output)\}")
_ECHO_SECONDS = 0.2
_ONLY_UPPER_BOUND = "the command cannot take a dynamic size: it runs a program only at its upper bound"


@dataclass(frozen=True)
class Call:
    """The files of one execution, all in `folder`. Their names never depend on the case's."""

    folder: Path
    program: Path
    inputs: Sequence[Path]
    output: Path  # the command writes output N to f"{output}-{N}.bin"
    data: Path | None = None  # the program's weights, if it keeps them in a .ptd


@dataclass(frozen=True)
class CommandRunner:
    """Runs a command once for each sample, without a shell, on a fresh folder. The case's time limit ends it.

    `command` is a list of arguments, or a function that makes one from a `Call`. In a list, `{folder}`, `{program}`,
    `{output}` and `{inputs}` are replaced by paths. Alone, `{inputs}` becomes an argument for each input; inside a
    longer argument, a comma-separated list. Tensors travel as raw bytes, and `inputs.json` describes them. `{data}`
    is the path of the .ptd. An argument that has it is left out for a program without one.
    """

    command: Sequence[str] | Callable[[Call], Sequence[str]]
    _: KW_ONLY
    evidence: Evidence = "device"
    failure: str | None = None  # a regular expression: a printed line that matches is an error, whatever the status
    name: str = "a command"

    def __post_init__(self) -> None:
        if isinstance(self.command, str) or not self.command:
            raise TypeError(f'command={self.command!r}: give a list of arguments, such as ["./run.sh", "{{program}}"]')

    def unavailable(self, trial: Trial) -> str | None:
        if trial.pte is None:
            return "the program was not serialized"
        if trial.traits.called != ("forward",):
            return "the command calls only forward, and the case calls other methods"
        if trial.mutated_buffers:
            return "the command starts afresh for each sample, so the model's state would be lost"
        if not all(hasattr(value, "dtype") for value in _declared_outputs(trial)):
            return "a command can return only tensors"
        return None

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        calls = list(zip(samples, trial.reference.native, strict=True))
        largest, outputs = max(calls, key=lambda call: _elements(call[0])), []
        for sample, expected in calls:
            try:
                outputs.append(self._run_sample(trial, sample, expected))
            except Stop:
                if _elements(sample) == _elements(largest[0]) or self._takes_dynamic_sizes(trial.workdir):
                    raise
                self._run_sample(trial, *largest)
                raise Stop("lowered", _ONLY_UPPER_BOUND) from None
        return outputs

    def _run_sample(self, trial: Trial, sample: Sequence[Any], expected: Sequence[Any]) -> list[torch.Tensor]:
        call = _write_files(trial.workdir, trial.pte or b"", sample)
        self._execute(call)
        written = [sample[at] for at in trial.lowered.written]
        return _read_outputs(trial, call, [*expected[: trial.reference.returned], *written])

    def _takes_dynamic_sizes(self, workdir: Path) -> bool:
        """Whether it runs a program below its upper bound, if that program needs no backend and no kernel."""
        import torch
        from executorch.exir import to_edge

        shapes = ({0: torch.export.Dim("length", max=8)},)
        identity = torch.export.export(torch.nn.Identity(), (torch.ones(8),), dynamic_shapes=shapes)
        call = _write_files(workdir, to_edge(identity).to_executorch().buffer, [torch.ones(3)])
        with contextlib.suppress(Stop, FileNotFoundError):
            self._execute(call)
            return Path(f"{call.output}-0.bin").read_bytes() == call.inputs[0].read_bytes()
        return False

    def _execute(self, call: Call) -> None:
        arguments = list(self.command(call)) if callable(self.command) else _fill_in(self.command, call)
        status, printed = _run_to_its_end(arguments)
        self.judge_ending(Path(arguments[0]).name, status, printed)

    def judge_ending(self, name: str, status: int, printed: str) -> None:
        """Raise `Stop` if the command's exit status, or what it printed, shows a failure."""
        lines = [line.strip() for line in printed.splitlines() if line.strip()]
        complaint = next((line for line in lines if self.failure and re.search(self.failure, line)), None)
        reason = f": {complaint or lines[-1]}" if lines else ""
        if status < 0:
            ending = signal.Signals(-status).name
            raise Stop("crash", f"{name} died of {ending}{reason}", signal=ending)
        if status:
            raise Stop("error", f"{name} exited with status {status}{reason}")
        if complaint:
            raise Stop("error", f"{name} reported a failure{reason}")


def _run_to_its_end(arguments: Sequence[str]) -> tuple[int, str]:
    """Its status and output. They go to a file, since a child that it leaves, such as a server, keeps a pipe open."""
    with tempfile.NamedTemporaryFile() as log, open(log.name, errors="replace") as reader:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        printed, status = "", None
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(_ECHO_SECONDS)
            printed += (news := reader.read())
            print(news, end="")  # as it comes, so that the result's log has it even if the command hangs
    return status, printed


def _elements(sample: Sequence[Any]) -> int:
    return sum(value.numel() for value in sample if hasattr(value, "numel"))


def _fill_in(command: Sequence[str], call: Call) -> list[str]:
    inputs = [str(path) for path in call.inputs]
    values = {"folder": call.folder, "program": call.program, "output": call.output, "inputs": ",".join(inputs)}
    values["data"], arguments = call.data or "", []
    for argument in (text for text in map(str, command) if call.data or "{data}" not in text):
        arguments += inputs if argument == "{inputs}" else [_PLACEHOLDER.sub(lambda m: str(values[m[1]]), argument)]
    return arguments


def _write_files(workdir: Path, pte: bytes, sample: Sequence[Any]) -> Call:
    # A new folder each time, so that a command which writes nothing cannot pass on an earlier call's outputs.
    folder = Path(tempfile.mkdtemp(prefix="call", dir=workdir))
    call = Call(folder, folder / "program.pte", [folder / f"i{at}.bin" for at in range(len(sample))], folder / "out")
    call.program.write_bytes(pte)
    if (workdir / DATA_FILE).exists():
        call = replace(call, data=shutil.copyfile(workdir / DATA_FILE, folder / DATA_FILE))
    described = [_write_input(path, value) for path, value in zip(call.inputs, sample, strict=True)]
    (folder / "inputs.json").write_text(json.dumps(described))
    return call


def _write_input(path: Path, value: Any) -> dict[str, Any]:
    import numpy
    import torch

    if not isinstance(value, torch.Tensor):
        path.write_bytes(b"" if value is None else numpy.array(value).tobytes())
        return {"file": path.name, "value": value}
    order = list(value.dim_order())
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.permute(order).reshape(-1))
    path.write_bytes(flat.view(torch.uint8).numpy().tobytes())
    dtype = str(value.dtype).removeprefix("torch.")
    return {"file": path.name, "dtype": dtype, "shape": list(value.shape), "dim_order": order}


def _declared_outputs(trial: Trial) -> list[Any]:
    return [getattr(node, "meta", {}).get("val") for node in trial.lowered.output_nodes]


def _read_outputs(trial: Trial, call: Call, expected: Sequence[Any]) -> list[torch.Tensor]:
    names = (Path(f"{call.output}-{at}.bin") for at in itertools.count())
    paths, declared = list(itertools.takewhile(Path.exists, names)), _declared_outputs(trial)
    outputs = len(declared) - len(trial.lowered.written)
    if len(paths) == len(declared):
        declared, expected = map(trial.lowered.in_runtime_order, (declared, expected))
    elif len(paths) != outputs:
        raise Stop("error", f"the command wrote {len(paths)} of {len(declared)} output files, from out-0.bin on")
    return [_read_output(*output) for output in zip(paths, declared, expected, strict=False)]


def _read_output(path: Path, declared: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Raw bytes have no shape: it is the one that the program declares or, where that is dynamic, the reference's."""
    import torch

    static = all(isinstance(size, int) for size in declared.shape)
    shape, order = list(declared.shape if static else expected.shape), declared.dim_order()
    data, size = path.read_bytes(), torch.Size(shape).numel() * declared.element_size()
    if len(data) != size:
        raise Stop("mismatch", f"{path.name} has {len(data)} bytes, expected {size} for {declared.dtype} {shape}")
    return tensor_from_bytes(data, declared.dtype, shape, order)
