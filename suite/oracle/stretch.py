"""The oracle for a stretch of a quantized model. A stretch has no float model, and its layers have many elements.

So it asks only whether the backend agrees with the graph, and it also looks for a gain, which one element hides.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from etsuite.evaluator.replay import Replay
from etsuite.oracle.finding import Finding, special_values
from etsuite.oracle.judge import Oracle
from etsuite.oracle.quantized import Samples, judge_by_share, judge_chain
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.oracle.reference import Reference

_DRAWS = 32


class StretchOracle(Oracle):
    """Judges the layers of a quantized model, those in float too: an error far below a step harms no such model."""

    def _judge_output(self, got: Samples, samples: list[int], output: int) -> list[Finding]:
        graph = self._models(samples, output)
        if not graph[0].is_floating_point():
            return super()._judge_output(got, samples, output)
        return [*map(special_values, got, graph), self._judge_numbers(got, graph, samples, output)]

    def _judge_numbers(self, got: Samples, graph: Samples, samples: list[int], output: int) -> Finding:
        quantized = self._quantized
        if not quantized or not quantized.unrounded:
            return judge_by_share(got, graph, graph, 0.0)
        params = quantized.params[output]
        if params and quantized.has_fixed_scales and self._rounds_like_graph and self.dtype == torch.float32:
            runs = itertools.islice(quantized.other_roundings(), _DRAWS)
            others = (self._from_runs(run, samples, output) for run in runs)
            return judge_chain(got, graph, others, quantized.lineage[output].bits or 8, params.scale)
        unrounded = self._from_runs(quantized.unrounded, samples, output)
        return judge_by_share(got, graph, unrounded, params.scale if params else 0.0)


def stretch_oracle(
    program: Any, samples: Sequence[Sequence[Any]], precision: str, is_quantized: bool, rounds_like_graph: bool
) -> Oracle:
    """Return the oracle for a stretch. That of a float model is the usual one."""
    replay = Replay(program)
    if not is_quantized:
        native = [run.values for run in replay.run(samples)]
        return Oracle(Reference(program, samples, native), precision)
    quantized = QuantizedReference(replay, samples, came_quantized=True)
    reference = Reference(program, samples, [run.values for run in quantized.runs])
    return StretchOracle(reference, precision, quantized, rounds_like_graph=rounds_like_graph)
