"""Programs that take and return integers: the quantize and dequantize at their edges are stripped."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from etsuite.oracle import qdq
from etsuite.oracle.replay import input_nodes
from etsuite.pipeline.trial import Trial
from etsuite.reports.record import QuantParams


def strip(trial: Trial) -> None:
    """Edit the exported program. Once it is lowered it is too late: a partitioner may take the nodes at the edges.

    That rules out `extract_io_quant_params`, which wants a lowered program, so this calls the two functions under it.
    """
    from executorch.exir.passes.quantize_io_pass import quantize_input, quantize_output

    program, result = trial.program, trial.result
    formats = trial.extras["input_formats"] = {}
    inputs = input_nodes(program)
    result.input_quant = [None] * len(inputs)
    for at, node in enumerate(inputs):
        # An input that something also reads in float has to stay float.
        if len(node.users) == 1 and qdq.is_quantize(user := next(iter(node.users))) and qdq.static_params(user):
            scale, zero_point, *formats[at] = quantize_input(program, at)
            result.input_quant[at] = QuantParams(float(scale), int(zero_point))

    result.output_quant = []
    for at, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind.name != "USER_OUTPUT":
            continue
        node, params = program.graph.output_node().args[0][at], None
        if qdq.is_dequantize(node) and qdq.static_params(node):
            spec.arg = dataclasses.replace(spec.arg, name=node.args[0].name)
            scale, zero_point, *_ = quantize_output(program, at)
            params = QuantParams(float(scale), int(zero_point))
        result.output_quant.append(params)
    program.graph_module.recompile()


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
