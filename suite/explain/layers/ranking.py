"""Measures what each layer's quantization costs, and proposes layers to leave in float. It runs in the worker."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import fresh
from etsuite.evaluator.nodes import is_float
from etsuite.explain.layers.given import as_converted
from etsuite.explain.layers.graph import SwitchableGraph
from etsuite.explain.layers.groups import Group, constants_of, find_layers, names_before_converting, names_for
from etsuite.explain.layers.report import FloatLayers, Layer, LayerReport, Range, write_setup
from etsuite.explain.layers.search import larger_sets, smallest_set
from etsuite.flow.definition import Trial
from etsuite.oracle import qdq
from etsuite.oracle.finding import EXACT_DB, pooled, snr_db
from etsuite.reports.results.text import count

_MAX_SAMPLES = 16  # every layer costs two runs of each
_FLOAT_DB = 60.0  # a model in float that is further than this from itself has been changed


def worst_snr(actual: Sequence[Sequence[Any]], expected: Sequence[Sequence[Any]]) -> float:
    """The SNR of the worst float output over all samples, or of the worst tensor if none is a float."""
    tensors = [at for at, value in enumerate(expected[0]) if isinstance(value, torch.Tensor)]
    figures = []
    for at in [at for at in tensors if is_float(expected[0][at])] or tensors:
        # Pooling skips what is not finite, which would hide a NaN that quantizing made.
        got = [row[at].double().nan_to_num(0.0, 0.0, 0.0) for row in actual]
        figures.append(snr_db(*pooled(got, [row[at] for row in expected])))
    return min(figures, default=EXACT_DB)


def rank(trial: Trial, target_db: float, progress: Callable[[str], None]) -> tuple[LayerReport, list[FloatLayers]]:
    """The ranking, and the sets of layers to check, the smallest first. The trial was quantized for ranking."""
    if trial.float_outputs is None:
        note = "There is no ranking of layers: the model came quantized. Give its Subject a float_model."
        return LayerReport(target_db=target_db, note=note), []
    if trial.subject.methods:
        note = "There is no ranking of layers, since each method is quantized by itself. Explain one as a module."
        return LayerReport(target_db=target_db, note=note), []
    converted, note = trial.quantized_module, ""
    if trial.traits.came_quantized:
        converted, original, missing = as_converted(trial)
        if missing:
            note = f"The float model lacks {count(missing, 'weight')} of the quantized one. Those stay rounded."
    elif not isinstance(converted, fx.GraphModule) or not (original := names_before_converting(converted)):
        note = f"There is no ranking of layers: {trial.flow.name} does not give its quantizer to prepare_pt2e."
        return LayerReport(target_db=target_db, note=note), []
    samples, expected = trial.reference.samples[:_MAX_SAMPLES], trial.float_outputs[:_MAX_SAMPLES]
    model = _Model(SwitchableGraph(converted, original, trial.reference.written_inputs), samples, expected)
    if not model.groups:
        where = "outside branches and loops" if qdq.quantized_nodes(model.switchable.graph) else "in this model"
        note = f"There is no ranking of layers: the quantizer rounded nothing {where}."
        return LayerReport(target_db=target_db, note=note), []
    layers = []
    for number in range(len(model.groups)):
        progress(f"measuring layer {number + 1} of {len(model.groups)}")
        layers.append(model.measure(number))
    order = sorted(range(len(layers)), key=lambda number: (-layers[number].gain_db, layers[number].alone_db))
    now, best = model.snr(frozenset()), model.snr(frozenset(order))
    proposals = []
    if best < target_db and now < target_db:
        note += f" No set of layers reaches the target: with all of them in float, the model is {best:.1f} dB."
        if trial.traits.came_quantized:
            note += " Its activations were not the cause, or the float model is not the one that it was made from."
        elif best < _FLOAT_DB:
            note += " The quantizer also rewrites the graph, and that changes the result."
    elif now < target_db and not trial.traits.came_quantized:  # checking a set of layers takes the quantizer
        proposals = _propose(model, layers, order, target_db, progress)
    ranked = [layers[number] for number in order]
    return LayerReport(
        target_db=target_db, snr_db=now, samples=len(samples), layers=ranked, note=note.strip()
    ), proposals


class _Model:
    """The quantized model, with its layers known by their numbers."""

    def __init__(
        self, switchable: SwitchableGraph, samples: Sequence[Sequence[Any]], expected: list[list[Any]]
    ) -> None:
        self.switchable, self._samples, self._expected = switchable, samples, expected
        self.groups = find_layers(switchable, samples)
        self.snr = functools.cache(self._snr)
        self._constants = constants_of(switchable.graph)
        self._float_outputs: dict[fx.Node, list[list[Any]]] = {group.last: [] for group in self.groups}
        self._extremes: dict[str, list[float]] = defaultdict(list)
        self._run(frozenset(range(len(self.groups))), self._note_float_value)

    def _note_float_value(self, node: fx.Node, value: Any, _: Any) -> None:
        if node in self._float_outputs:
            self._float_outputs[node].append(fresh(pytree.tree_leaves(value)))
        seen_before = node.op == "get_attr" and isinstance(value, torch.nn.Parameter) and node.name in self._extremes
        if is_float(value) and not seen_before and (finite := value[value.isfinite()]).numel():
            self._extremes[node.name] += [float(finite.min()), float(finite.max())]

    def _run(self, in_float: frozenset[int], watch: Any = None) -> list[list[Any]]:
        names = {node.name for number in in_float for node in self.groups[number].nodes}
        return self.switchable.run(self._samples, names, watch)

    def _snr(self, in_float: frozenset[int]) -> float:
        return worst_snr(self._run(in_float), self._expected)

    def measure(self, number: int) -> Layer:
        group, own = self.groups[number], []

        def keep_own_output(node: fx.Node, _: Any, rounded: Any) -> None:
            if node is group.last:
                own.append(fresh(pytree.tree_leaves(rounded)))

        alone = self._run(frozenset(range(len(self.groups))) - {number}, keep_own_output)
        return Layer(
            module=group.origin.module,
            op=group.origin.op,
            node=group.origin.node,
            snr_db=round(worst_snr(own, self._float_outputs.pop(group.last)), 1),
            # Adding zero turns -0.0 into 0.0.
            gain_db=round(self.snr(frozenset({number})) - self.snr(frozenset()), 1) + 0.0,
            alone_db=round(worst_snr(alone, self._expected), 1),
            ranges=list(dict.fromkeys(self._ranges(group))),
        )

    def _ranges(self, group: Group) -> Iterator[Range]:
        """Those of the tensors that go into the layer and come out of it."""
        for node in group.nodes:
            for source in node.all_input_nodes:
                rounding = self.switchable.inputs.get(node.name, {}).get(source.name)
                if rounding and source in self._constants:
                    yield from self._range("weight", source, rounding.scale)
                elif rounding and source not in group.nodes:
                    yield from self._range("input", source, rounding.scale)
        if rounding := self.switchable.outputs.get(group.last.name):
            yield from self._range("output", group.last, rounding.scale)

    def _range(self, role: Any, node: fx.Node, scale: float | None) -> Iterator[Range]:
        if extremes := self._extremes.get(node.name):
            yield Range(role, min(extremes), max(extremes), scale)


def _propose(
    model: _Model, layers: list[Layer], by_gain: list[int], target_db: float, progress: Callable[[str], None]
) -> list[FloatLayers]:
    def snr(in_float: frozenset[int]) -> float:
        progress(f"searching for layers to leave in float, try {model.snr.cache_info().currsize - len(layers)}")
        return model.snr(in_float)

    by_harm = sorted(by_gain, key=lambda number: layers[number].alone_db)
    first, smallest = smallest_set([by_harm, by_gain], lambda in_float: snr(in_float) >= target_db)
    return [
        FloatLayers(
            layers=[layers[number] for number in by_gain if number in numbers],
            setup=write_setup(*names_for(model.switchable, [model.groups[number] for number in numbers])),
            estimated_db=model.snr(frozenset(numbers)),
            smallest=smallest and numbers is first,
        )
        for numbers in (first, *larger_sets(first, by_harm, snr))
    ]
