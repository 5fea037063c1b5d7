"""A sketch as Python source. The search runs the very class that ends up in the script."""

import math
import operator
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from etsuite.cases.case import Subject
from etsuite.sketch.graph import GETITEM, Branch, Ref, Sketch, Step, Values, branches_in, is_channels_last

TensorText = Callable[[str, torch.Tensor], str]
INLINE_ELEMENTS = 256  # a larger tensor is not spelled out in a script
_WIDTH = 110
_HOLDERS = {
    "parameter": "self.{name} = torch.nn.Parameter({value})",
    "frozen": "self.{name} = torch.nn.Parameter({value}, requires_grad=False)",
    "buffer": 'self.register_buffer("{name}", {value})',
    "unsaved": 'self.register_buffer("{name}", {value}, persistent=False)',
    "attribute": "self.{name} = {value}",
}


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def build_subject(sketch: Sketch) -> Subject:
    names: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten, "operator": operator, "math": math}
    names |= {"inf": math.inf, "nan": math.nan, "DATA": sketch.tensors}
    source = model_source(sketch, lambda name, _: f"DATA[{name!r}]") + f"\nshapes = {dynamic_shapes_source(sketch)}"
    exec(compile(source, "<reduced model>", "exec"), names)
    return Subject(
        names["Model"](),
        [tuple(row.values()) for row in sketch.by_call(sketch.samples)],
        calibration=[tuple(row.values()) for row in sketch.calibration],
        dynamic_shapes=names["shapes"],
        methods=sketch.named_methods,
    )


def model_source(sketch: Sketch, tensor_text: TensorText) -> str:
    lines = ["class Model(torch.nn.Module):"]
    if sketch.constants:
        lines += ["    def __init__(self):", "        super().__init__()"]
        for name, constant in sketch.constants.items():
            text = _HOLDERS[constant.kind].format(name=name, value=tensor_text(name, constant.value))
            lines.append(textwrap.indent(text, " " * 8))
        lines.append("")
    return "\n".join([*lines, textwrap.indent(methods_source(sketch), " " * 4)]) + "\n"


def methods_source(sketch: Sketch) -> str:
    def function(name: str, inputs: Sequence[str], first: list[str], steps: Sequence[Step], returned: Any) -> str:
        body = [*first, *(_statement(step, sketch) for step in steps), f"return {_text(returned, sketch)}"]
        return f"def {name}({', '.join(inputs)}):\n" + textwrap.indent("\n".join(body), " " * 4)

    texts = []
    for method in sketch.methods:
        branches = [function(b.name, b.inputs, [], b.steps, b.returned) + "\n" for b in branches_in(method.steps)]
        texts.append(function(method.name, ["self", *method.inputs], branches, method.steps, method.outputs))
    return "\n\n".join(texts)


def dynamic_shapes_source(sketch: Sketch) -> str:
    def dims(sizes: dict[int, int]) -> str:
        listed = ", ".join(f"{dim}: torch.export.Dim.AUTO(max={size})" for dim, size in sizes.items())
        return f"{{{listed}}}" if sizes else "None"

    dynamic = sketch.dynamic_sizes()
    return f"({', '.join(map(dims, dynamic.values()))},)" if dynamic else "None"


def samples_source(name: str, rows: Sequence[Values], tensor_text: TensorText) -> str:
    lines = [f"def {name}():", "    return ["]
    for number, row in enumerate(rows):
        values = [
            tensor_text(f"{name}.{number}.{key}", value) if isinstance(value, torch.Tensor) else repr(value)
            for key, value in row.items()
        ]
        lines += ["        (", *(textwrap.indent(f"{value},", " " * 12) for value in values), "        ),"]
    return "\n".join([*lines, "    ]"]) + "\n"


class Literals:
    """Spells tensors out exactly. Those too large for that are collected in `stored`, for a file beside the script."""

    def __init__(self) -> None:
        self.stored: dict[str, torch.Tensor] = {}

    def __call__(self, name: str, tensor: torch.Tensor) -> str:
        shape = ", ".join(map(str, tensor.shape))
        dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
        if not tensor.numel():
            text = f"torch.empty({shape}{dtype})"
        elif tensor.numel() <= INLINE_ELEMENTS:
            text = f"torch.tensor({_elements(tensor)}{dtype})" + (f".reshape({shape})" if tensor.dim() > 1 else "")
        elif torch.equal(tensor, noise(*tensor.shape).to(tensor.dtype)):
            text = f"noise({shape})" + (f".to({tensor.dtype})" if dtype else "")
        else:
            self.stored[name] = tensor
            text = f"DATA[{name!r}].clone()"
        if is_channels_last(tensor):
            return f"{text}.clone(memory_format=torch.channels_last{'_3d' if tensor.dim() == 5 else ''})"
        if tensor.is_contiguous():
            return text
        if 0 in tensor.stride():
            first = ", ".join(":" if stride else ":1" for stride in tensor.stride())
            return f"{text}[{first}].contiguous().expand({shape})"
        return f"torch.empty_strided({list(tensor.shape)}, {list(tensor.stride())}{dtype}).copy_({text})"


def _elements(tensor: torch.Tensor) -> str:
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    numbers = [str(numpy.float32(value)) if narrow else repr(value) for value in tensor.flatten().tolist()]
    if not tensor.dim():
        return numbers[0]
    text = ", ".join(numbers)
    if len(text) < _WIDTH // 2:
        return f"[{text}]"
    return "[\n" + textwrap.indent(textwrap.fill(text, _WIDTH - 16, break_on_hyphens=False), " " * 4) + ",\n]"


def _statement(step: Step, sketch: Sketch) -> str:
    args = [_text(value, sketch) for value in step.args]
    if step.target == GETITEM:
        return f"{step.name} = {args[0]}[{args[1]}]"
    options = [f"{key}={_text(value, sketch)}" for key, value in step.kwargs.items()]
    return f"{step.name} = {step.target}({', '.join(args + options)})"


def _text(value: Any, sketch: Sketch) -> str:
    if isinstance(value, Ref | Branch):
        return f"self.{value.name}" if value.name in sketch.constants else value.name
    if isinstance(value, list | tuple):
        items = ", ".join(_text(item, sketch) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
    return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else repr(value)
