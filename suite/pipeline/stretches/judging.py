"""Runs the stretches of a deep model on the backend, and finds the first layer that it gets wrong.

A stretch is not the user's program, and backends have faults that only an input or an output in that place triggers.
So a wrong layer counts only if it is also wrong between its neighbours, and the model's own outputs allow for it.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from etsuite.cases.case import Subject
from etsuite.evaluator.core import Evaluator
from etsuite.evaluator.nodes import is_float
from etsuite.evaluator.replay import Replay
from etsuite.flow.definition import Trial
from etsuite.flow.products import Exported
from etsuite.oracle.finding import Finding, as_vector, rms
from etsuite.oracle.reference import Reference
from etsuite.oracle.stretch import stretch_oracle
from etsuite.pipeline.stages import export_module
from etsuite.pipeline.stretches.cutting import Stretch, record_calls, side_by_side
from etsuite.pipeline.stretches.layers import Layer, LayeredGraph
from etsuite.reports.results.record import Result

Rows = list[list[Any]]  # the outputs for each call

_SIDE_BY_SIDE = 40  # stretches in one program. The time of a partitioner grows faster than its graph
_MAX_LOWERINGS = 5  # of each layer, on average, while programs that fail are halved
_MAX_SUSPECTS = 8  # that are tried between their neighbours
_SHOWS_AGAIN = 0.4  # of the error. Where other roundings drown it, half of it seems to show whether it is there or not
_RULED_OUT = 3.0  # times as far from the backend's outputs as the graph is, or as the quantization noise


@dataclass
class Findings:
    """What the stretches of one model show."""

    judged: int = 0
    unjudged: list[Layer] = field(default_factory=list)  # they do not run by themselves, or are wrong only so
    wrong: Stretch | None = None  # the first layer that the backend gets wrong in the model
    finding: Finding = field(default_factory=Finding)  # of that layer
    widened: Stretch | None = None  # that layer with the neighbours between which its error shows again


class StretchJudge:
    """Judges the layers of a trial's graph. `execute` takes a trial from its exported program to its outputs."""

    def __init__(self, trial: Trial, graph: LayeredGraph, execute: Callable[[Trial], None]) -> None:
        self._trial = trial
        self._graph = graph
        self._execute = execute
        self._calls = record_calls(graph, trial.reference.samples)

    def judge(self, with_moves: bool) -> Findings:
        layers = [layer for layer in self._graph.layers if with_moves or not layer.only_moves]
        stretches = [self.cut([layer]) for layer in layers if self._graph.results_of([layer])]
        stretches = [stretch for stretch in stretches if stretch.samples[0]]
        outputs = self._run_in_halves(stretches)
        found, suspects = Findings(), 0
        for stretch in stretches:
            finding = self._finding(stretch, outputs[stretch]) if stretch in outputs else None
            if finding and finding.passes:
                found.judged += 1
                continue
            suspects += finding is not None
            if finding and suspects <= _MAX_SUSPECTS and (longer := self._confirmed(stretch, outputs[stretch])):
                return Findings(found.judged + 1, found.unjudged, stretch, finding, longer)
            found.unjudged += stretch.layers
        return found

    def cut(self, layers: Sequence[Layer]) -> Stretch:
        return Stretch(self._graph, layers, self._calls.values())

    # On the backend

    def _run_widened(self, stretch: Stretch) -> tuple[Stretch, Rows] | None:
        """Run a layer with its neighbours. Another bug of the backend may stop that, so then those of one side do."""
        for layers in self._graph.surroundings(stretch.layers[0]):
            longer = self.cut(layers)
            if ran := self._run([longer]):
                return longer, ran[longer]
        return None

    def _run_in_halves(self, stretches: list[Stretch]) -> dict[Stretch, Rows]:
        """Run many in each program. If one fails, try each half, so that one odd layer does not cost all the others."""
        outputs: dict[Stretch, Rows] = {}
        pending = [stretches[start : start + _SIDE_BY_SIDE] for start in range(0, len(stretches), _SIDE_BY_SIDE)]
        budget = _MAX_LOWERINGS * len(stretches)
        while pending and budget > 0:
            group = pending.pop(0)
            budget -= len(group)
            ran = self._run(group)
            outputs |= ran
            if not ran and len(group) > 1:
                pending += [group[: len(group) // 2], group[len(group) // 2 :]]
        return outputs

    def _run(self, stretches: Sequence[Stretch]) -> dict[Stretch, Rows]:
        """Return the backend's outputs for each stretch, or none at all if their program fails on the way."""
        whole, counts = self._trial, [len(stretch.results) for stretch in stretches]
        with tempfile.TemporaryDirectory() as workdir:
            result = Result(case=whole.result.case, flow=whole.result.flow, verdict="not_run")
            trial = Trial(whole.case, whole.flow, result, Path(workdir), read_log=whole.read_log)
            trial.time_limit, trial.extras = whole.time_limit, dict(whole.extras)
            trial.subject = Subject(*side_by_side(stretches))
            try:
                program = export_module(trial, trial.subject.module, whole.flow.strict)
                trial.float_export = trial.exported = Exported({"forward": program}, program)
                blanks = [[None] * sum(counts)] * len(self._calls)  # each stretch gets an oracle of its own
                trial.reference = Reference(program, trial.subject.samples, blanks)
                self._execute(trial)
            except Exception as error:
                print(f"A program of {len(stretches)} stretches fails: {error!r}")  # into the worker's log
                return {}
        rows = trial.outputs or []
        if [len(row) for row in rows] != [sum(counts)] * len(self._calls):
            return {}
        outputs, start = {}, 0
        for stretch, count in zip(stretches, counts, strict=True):
            outputs[stretch] = [row[start : start + count] for row in rows]
            start += count
        return outputs

    def _finding(self, stretch: Stretch, actual: Rows) -> Finding:
        flow, is_quantized = self._trial.flow, self._trial.quantized_reference is not None
        oracle = stretch_oracle(stretch, stretch.samples, flow.precision, is_quantized, flow.rounds_like_graph)
        return oracle.judge(actual).finding

    # Is the fault the model's, or only the stretch's?

    def _confirmed(self, stretch: Stretch, actual: Rows) -> Stretch | None:
        """Return the longer stretch in which a layer's error shows again, if the model can have that error too."""
        right = _evaluate(Replay(stretch), stretch.samples)  # type: ignore[arg-type]
        if _forms(actual) != _forms(right):
            return None
        # The error is added, not the value put in its place, so that it also fits where the layer's input moved.
        errors = {}
        for at, node in enumerate(stretch.results):
            errors[node] = [got[at] - wanted[at] for got, wanted in zip(actual, right, strict=True)]
        widened = None if self._outputs_rule_out(errors) else self._run_widened(stretch)
        return widened[0] if widened and self._shows_again(*widened, errors) else None

    def _outputs_rule_out(self, errors: Mapping[fx.Node, list[torch.Tensor]]) -> bool:
        """Return whether the model would be far from what the backend gave, if the layer had these errors there."""
        trial, quantized = self._trial, self._trial.quantized_reference
        count = max(self._calls) + 1
        if not trial.outputs or len(self._calls) != count:
            return False
        native = trial.reference.native[:count]
        right = [run.values for run in quantized.runs[:count]] if quantized else native
        unrounded = [run.values for run in quantized.unrounded[:count]] if quantized and quantized.unrounded else native
        faulty = _evaluate(self._graph.replay, trial.reference.samples[:count], errors)
        actual = trial.outputs[:count]
        if _forms(actual) != _forms(right) or _forms(faulty) != _forms(right):
            return False
        usual = max(_distance(actual, right), _distance(right, unrounded))
        return _distance(actual, faulty) > _RULED_OUT * usual

    def _shows_again(self, longer: Stretch, actual: Rows, errors: Mapping[fx.Node, list[torch.Tensor]]) -> bool:
        """Return whether the backend's outputs for a longer stretch lean the way that these errors would push them."""
        replay = Replay(longer)  # type: ignore[arg-type]
        by_name = {node.name: node for node in replay.graph.nodes}
        moved = {
            by_name[longer.copies[node].name]: values for node, values in _aliases(errors) if node in longer.copies
        }
        right, faulty = _evaluate(replay, longer.samples), _evaluate(replay, longer.samples, moved)
        if _forms(actual) != _forms(right):
            return False
        expected, seen = _difference(faulty, right), _difference(actual, right)
        return float(expected @ seen) > _SHOWS_AGAIN * float(expected @ expected)


def _aliases(errors: Mapping[fx.Node, list[torch.Tensor]]) -> list[tuple[fx.Node, list[torch.Tensor]]]:
    """Return the errors for every node that has the same value. Each reader may have a dequantize node of its own."""
    found = []
    for node, values in errors.items():
        source = node.all_input_nodes[0]
        twins = [user for user in source.users if user.target == node.target and user.args == node.args]
        found += [(twin, values) for twin in twins]
    return found


def _evaluate(
    replay: Replay, samples: Sequence[Sequence[Any]], errors: Mapping[fx.Node, list[torch.Tensor]] | None = None
) -> Rows:
    """Run a graph in eager mode. `errors` holds what to add to some nodes, in each call."""
    remaining = {node: iter(values) for node, values in _aliases(errors or {})}

    def add_error(node: fx.Node, inputs: list[Any], value: Any) -> Any:
        if node in remaining:
            return value.add_(next(remaining[node]))
        return value

    return [run.values for run in replay.run(samples, Evaluator(adjust=add_error))]


def _forms(rows: Rows) -> list[Any]:
    return [[(value.shape, value.dtype) for value in row if is_float(value)] for row in rows]


def _difference(first: Rows, second: Rows) -> torch.Tensor:
    """Return the difference of the float outputs as one vector. Where only one is finite, it is as large as any."""
    vectors = [
        as_vector([torch.zeros(1), *(v for row in rows for v in row if is_float(v))]) for rows in (first, second)
    ]
    largest = float(vectors[1].nan_to_num(0.0, 0.0, 0.0).abs().max())
    same = (vectors[0] == vectors[1]) | (vectors[0].isnan() & vectors[1].isnan())
    return (vectors[0] - vectors[1]).nan_to_num(largest, largest, -largest).masked_fill(same, 0.0)


def _distance(first: Rows, second: Rows) -> float:
    return rms(_difference(first, second))
