"""What the quantized graph gives in eager mode: as it is, and with the other roundings that a backend may make."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from etsuite.evaluator.core import Adjust, Evaluator
from etsuite.evaluator.nodes import op_name
from etsuite.evaluator.replay import Outputs, Replay
from etsuite.oracle import near_ties, qdq
from etsuite.oracle.rounding import with_other_steps
from etsuite.oracle.ties import selection_readers


class QuantizedReference:
    """What the quantized graph gives in eager, and how each of its outputs was quantized.

    For a model that came quantized, the noise is measured against its unrounded graph. Its loss is judged only if
    there are `float_outputs`, from the model that it was made of.
    """

    def __init__(
        self,
        replay: Replay,
        samples: Sequence[Sequence[Any]],
        *,
        came_quantized: bool = False,
        float_outputs: list[list[Any]] | None = None,
    ) -> None:
        self.came_quantized = came_quantized
        self.float_outputs = float_outputs
        self.replay = replay
        self._samples = samples
        self.runs = replay.run(samples, readers=selection_readers(replay))
        self.ops = {op_name(node) for node in replay.graph.nodes} - {""}
        lineages = qdq.lineages(replay.graph)
        self.lineage = [lineages.get(node, qdq.Lineage()) for node in replay.output_nodes]
        self.params = [qdq.static_params(node) for node in replay.output_nodes]
        self.has_fixed_scales = near_ties.has_fixed_scales(replay.graph)
        self._drawn: list[list[Outputs]] = []
        self._draws = near_ties.runs_with_other_roundings(replay, samples)

    @functools.cached_property
    def unrounded(self) -> list[Outputs] | None:
        """For a model that came quantized, the runs in which no activation is rounded."""
        if not self.came_quantized:
            return None
        return self.replay.run(self._samples, qdq.UNROUNDED)

    def other_roundings(self) -> Iterator[list[Outputs]]:
        """Yield runs in which the roundings near a tie go the other way. Each is made once, when it is first wanted."""
        for number in itertools.count():
            if number == len(self._drawn):
                self._drawn.append(next(self._draws))
            yield self._drawn[number]

    @functools.cached_property
    def other_steps(self) -> list[list[Outputs]]:
        """Runs in which steps, such as `floor`, fall the other way."""

        def run(adjust: Adjust) -> list[Outputs]:
            return self.replay.run(self._samples, Evaluator(adjust=adjust))

        return with_other_steps(self.replay, run, torch.float32)
