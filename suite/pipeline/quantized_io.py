"""Programs that take and return integers: the quantize and dequantize at their edges are stripped."""

from collections.abc import Sequence
from typing import Any

import torch

from etsuite.oracle import qdq
from etsuite.pipeline.trial import Trial
from etsuite.reports.record import QuantParams


def input_nodes(program: Any) -> list[torch.fx.Node]:
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    return [node for spec, node in zip(specs, nodes, strict=True) if spec.kind.name == "USER_INPUT"]


def strip(trial: Trial) -> None:
    """Call between export to edge and partitioning, while the nodes at the edges are still in the graph."""
    from executorch.exir.passes.quantize_io_pass import extract_io_quant_params

    program = trial.edge.exported_program()
    users = [list(node.users) for node in input_nodes(program)]
    inputs = {at: u[0] for at, u in enumerate(users) if len(u) == 1 and qdq.is_quantize(u[0]) and qdq.static_params(u[0])}
    returned = program.graph.output_node().args[0]
    first = len(returned) - len(trial.reference.native[0])
    outputs = [at for at, node in enumerate(returned) if at >= first and qdq.is_dequantize(node) and qdq.static_params(node)]
    formats = {at: node.args[3:6] for at, node in inputs.items()}
    reported = extract_io_quant_params(trial.edge, input_idxs=list(inputs), output_idxs=outputs)

    def pairs(side: str, positions: Sequence[int], size: int) -> list[QuantParams | None]:
        values = dict(zip(positions, reported[side].values(), strict=True))
        found = {at: QuantParams(float(v["scale"]), int(v["zero_point"])) for at, v in values.items()}
        return [found.get(at) for at in range(size)]

    trial.result.input_quant = pairs("inputs", list(inputs), len(users))
    trial.result.output_quant = pairs("outputs", outputs, len(returned))[first:]
    trial.extras["input_formats"] = formats


def quantize_inputs(trial: Trial, sample: Sequence[Any]) -> list[Any]:
    values = list(sample)
    for at, (low, high, dtype) in trial.extras["input_formats"].items():
        if params := trial.result.input_quant[at]:
            values[at] = (torch.round(values[at] * (1.0 / params.scale)) + params.zero_point).clamp(low, high).to(dtype)
    return values


def dequantize_outputs(trial: Trial, outputs: Sequence[Any]) -> list[Any]:
    values = list(outputs)
    for at, params in enumerate(trial.result.output_quant[: len(values)]):
        if params:
            if values[at].is_floating_point():
                raise TypeError(f"output {at} is still {values[at].dtype} after its dequantize was stripped")
            dtype = trial.reference.native[0][at].dtype
            values[at] = ((values[at].float() - params.zero_point) * params.scale).to(dtype)
    return values
