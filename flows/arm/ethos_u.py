"""Ethos-U delegates on the emulator: what ExecuTorch's backend does on a board, and the check against TOSA."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from etsuite.flows.arm.emulator.blob import Blob, Port, read_blob
from etsuite.flows.arm.emulator.errors import IllegalProgram, NotModelled
from etsuite.flows.arm.lowering import vela_input
from etsuite.flows.arm.reference_model import count_tensors, execute_tosa
from etsuite.steps.delegate_models import Delegate, Execute, in_memory_order, tensor_from_bytes

_INPUT_TYPES = ("torch.int8", "torch.uint8", "torch.int16", "torch.int32", "torch.bool")
_WITHOUT_CACHE = ("Shared_Sram", "Sram_Only")


def compiler_flag(compile_specs: Mapping[str, bytes], name: str) -> str:
    """Return the value that Vela got for a flag, or an empty string."""
    values = re.findall(rf"(?:^|\s)--{name}[= ](\S+)", compile_specs.get("compile_flags", b"").decode(errors="replace"))
    return values[-1] if values else ""


def fast_scratch_size(compile_specs: Mapping[str, bytes]) -> int | None:
    """Return the bytes of fast scratch memory that the program's memory mode has, or None if that is not known."""
    mode, given = compiler_flag(compile_specs, "memory-mode"), compiler_flag(compile_specs, "arena-cache-size")
    if mode in _WITHOUT_CACHE:
        return 0
    if given.isdigit():
        return int(given)
    named = re.fullmatch(r"Dedicated_Sram_(\d+)KB", mode)
    return int(named[1]) * 1024 if named else None


class EmulatedDelegate:
    """Runs a delegate on the emulator. It copies the tensors in and out as ExecuTorch's backend does."""

    def __init__(self, delegate: Delegate) -> None:
        self.blob = read_blob(delegate.processed_bytes, delegate.named_data)
        self._fast_scratch_size = fast_scratch_size(delegate.compile_specs)

    @cached_property
    def _npu(self) -> Any:
        from etsuite.flows.arm.emulator.npu import Npu

        return Npu(self.blob, self._fast_scratch_size)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        check_fit(self.blob, arguments)
        count = len(self.blob.inputs)
        results = self._npu.run([in_memory_order(tensor).numpy().tobytes() for tensor in arguments[:count]])
        return list(map(_output, results, self.blob.outputs, arguments[count:]))


def check_fit(blob: Blob, arguments: Sequence[Any]) -> None:
    """Refuse a blob whose inputs and outputs are not the delegate's. The runtime matches them by position."""
    count = len(blob.inputs)
    if count + len(blob.outputs) != len(arguments):
        raise IllegalProgram(
            f"the delegate has {len(arguments)} inputs and outputs, "
            f"and its blob lists {_ports(count, len(blob.outputs))}"
        )
    for at, (port, tensor) in enumerate(zip(blob.inputs, arguments, strict=False)):
        is_taken = str(getattr(tensor, "dtype", "")) in _INPUT_TYPES
        if not is_taken or (port.element_size, port.elements) != (tensor.element_size(), tensor.numel()):
            raise _misfit(f"input {at}", tensor, port)
    for at, (port, tensor) in enumerate(zip(blob.outputs, arguments[count:], strict=True)):
        if port.size == tensor.nbytes:
            continue
        if port.element_size == tensor.element_size() == 1 and 2 * port.size == tensor.nbytes:
            raise NotModelled("an output of packed 4-bit values")
        rows = port.elements // max(port.shape[-1], 1)
        has_padded_rows = port.size > tensor.nbytes and tensor.numel() % rows == 0
        if port.element_size != tensor.element_size() or not has_padded_rows:
            raise _misfit(f"output {at}", tensor, port)


def _ports(inputs: int, outputs: int) -> str:
    return f"{inputs} input{'s' * (inputs != 1)} and {outputs} output{'s' * (outputs != 1)}"


def _misfit(name: str, value: Any, port: Port) -> IllegalProgram:
    given = f"{value.dtype} {list(value.shape)}" if hasattr(value, "dtype") else repr(value)
    listed = f"{port.elements:,} integers of {8 * port.element_size} bits"
    return IllegalProgram(f"{name} of the delegate is {given}, and its blob has {listed} for it")


def _output(data: bytes, port: Port, blank: Any) -> Any:
    if len(data) != blank.nbytes:  # Vela has padded each row, and the backend leaves the padding out
        stored = port.shape[-1] * port.element_size
        wanted = blank.nbytes * stored // len(data)
        data = b"".join(data[start : start + wanted] for start in range(0, len(data), stored))
    return tensor_from_bytes(data, blank.dtype, blank.shape, blank.dim_order())


@dataclass
class CrossCheck:
    """Runs each delegate on the emulator, and its TOSA graph on the reference model. It keeps what it finds.

    The outputs are the emulator's. Where the emulator stops at something that it does not model, they are the
    reference model's.
    """

    workdir: Path
    emulates: bool = True  # if not, it checks only that the blob lists the graph's inputs and outputs
    difference: str = ""  # the first one between the two
    not_modelled: str = ""

    def load(self, delegate: Delegate) -> Execute:
        graph = vela_input(self.workdir, delegate.compile_specs)
        try:
            return partial(self._execute, graph, EmulatedDelegate(delegate))
        except NotModelled as error:
            self.not_modelled = str(error)
            return partial(execute_tosa, graph)

    def _execute(self, graph: bytes, emulated: EmulatedDelegate, arguments: list[Any]) -> list[Any]:
        expected = execute_tosa(graph, arguments)  # first, since Vela is not to blame for a graph that is invalid
        listed, needed = (len(emulated.blob.inputs), len(emulated.blob.outputs)), count_tensors(graph)
        if listed != needed:
            raise IllegalProgram(f"the TOSA graph has {_ports(*needed)}, and Vela's blob lists {_ports(*listed)}")
        if not self.emulates:
            return expected
        try:
            outputs = emulated(arguments)
        except NotModelled as error:
            self.not_modelled = self.not_modelled or str(error)
            return expected
        self.difference = self.difference or _first_difference(outputs, expected)
        return outputs


def _first_difference(outputs: Sequence[Any], expected: Sequence[Any]) -> str:
    import torch

    for at, pair in enumerate(zip(outputs, expected, strict=True)):
        got, wanted = (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor for tensor in pair)
        errors = (got.double() - wanted.double()).abs()
        if errors.any():
            wrong = f"{int(errors.count_nonzero()):,} of {errors.numel():,} elements, by up to {int(errors.max()):,}"
            return f"Vela's program differs from its TOSA graph: the delegate's output {at} is off in {wrong}"
    return ""
