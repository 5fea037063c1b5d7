"""Programs that take and return integers: the quantize and dequantize at their edges are stripped."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

# By position: the scale, the zero point, the lowest and the highest integer, and their dtype.
Formats = Mapping[int, tuple[Any, ...]]


def strip_conversions(program: Any) -> tuple[Formats, Formats]:
    """Edits the exported program, and gives the formats of its inputs and outputs.

    Once it is lowered it is too late, since a partitioner may take the nodes at the edges.
    """
    from executorch.exir.passes.quantize_io_pass import quantize_input, quantize_output

    def has_static_scale(node: Any, kind: str) -> bool:
        return f".{kind}_" in str(getattr(node, "target", "")) and isinstance(node.args[1], float)

    signature, inputs, outputs = program.graph_signature, {}, {}
    pairs = zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    for at, node in enumerate([node for spec, node in pairs if spec.kind.name == "USER_INPUT"]):
        # An input that something also reads in float has to stay float.
        if len(node.users) == 1 and has_static_scale(next(iter(node.users)), "quantize"):
            inputs[at] = tuple(quantize_input(program, at))
    for at, spec in enumerate(signature.output_specs):
        node = program.graph.output_node().args[0][at]
        if spec.kind.name == "USER_OUTPUT" and has_static_scale(node, "dequantize"):
            spec.arg = dataclasses.replace(spec.arg, name=node.args[0].name)
            outputs[at] = tuple(quantize_output(program, at))
    program.graph_module.recompile()
    return inputs, outputs


def to_integers(sample: Sequence[Any], formats: Formats) -> list[Any]:
    values = list(sample)
    for at, (scale, zero_point, low, high, dtype) in formats.items():
        values[at] = ((values[at] * (1.0 / scale)).round() + zero_point).clamp(low, high).to(dtype)
    return values


def to_floats(outputs: Sequence[Any], formats: Formats, like: Sequence[Any]) -> list[Any]:
    """`like` holds outputs of the model, for their dtypes."""
    values = list(outputs)
    for at, (scale, zero_point, *_) in formats.items():
        if at >= len(values):
            break
        if values[at].is_floating_point():
            raise TypeError(f"output {at} is still {values[at].dtype} after its dequantize was stripped")
        values[at] = ((values[at].float() - zero_point) * scale).to(like[at].dtype)
    return values
