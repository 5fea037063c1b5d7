"""Judges every output of every sample, and picks the rule that fits each.

First the number, shapes and dtypes of the outputs must match. Then:

- An output that nothing quantized is compared with the float model: exactly if it holds integers or booleans, and
  else within the bound of `floats.py`.
- A quantized output gets the two questions of `quantized.py`.

Here `sample` and `output` are positions, and `samples` lists the samples in which an output has elements.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from etsuite.evaluator.replay import Outputs
from etsuite.oracle.finding import Finding, figures, pooled, rms, snr_db, special_values, worst_figures, wrong_elements
from etsuite.oracle.float_runs import Wanted, judge_with_fewest_runs
from etsuite.oracle.floats import limit_for, typical
from etsuite.oracle.quantized import (
    Samples,
    is_one_operator,
    judge_agreement,
    judge_chain,
    judge_loss,
    judge_parts,
    step_of,
)
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.oracle.rounding import without_jumps
from etsuite.oracle.ties import Selection
from etsuite.reports.results.record import AFTER_QUANTIZING

_MOSTLY_NOISE_DB = 40.0  # where eager is further than this from float64, an output may be nothing but rounding errors
_DRAWS, _DRAWS_IF_LARGE = 32, 12  # of other roundings


@dataclass(frozen=True)
class Judgement:
    """What the oracle says about all the outputs of a case."""

    finding: Finding  # the worst
    figures: dict[str, float]  # the worst over the outputs, against the float model. Empty if there is none
    has_values: bool = False  # the outputs have the right form, and some hold finite numbers


class Oracle:
    """Judges a backend's outputs for one case.

    `output_dtypes` maps a dtype to the one that the backend is meant to return in its place. A backend that
    `rounds_like_graph` rounds a value wherever the quantized graph does, and computes in integers.
    """

    def __init__(
        self,
        reference: Reference,
        precision: str,
        quantized: QuantizedReference | None = None,
        output_dtypes: Mapping[str, str] | None = None,
        rounds_like_graph: bool = True,
    ) -> None:
        self._reference = reference
        self._quantized = quantized
        self._rounds_like_graph = rounds_like_graph
        self._stand_ins = {getattr(torch, old): getattr(torch, new) for old, new in (output_dtypes or {}).items()}
        self.dtype = reference.dtype
        if precision != "float32":  # a float64 case keeps its own precision, unless the flow computes in half
            self.dtype = max(self.dtype, getattr(torch, precision), key=lambda dtype: torch.finfo(dtype).eps)

    def judge(self, actual: Sequence[Sequence[Any]], count: int | None = None) -> Judgement:
        """Judge a row of outputs for each sample. With `count`, a row has only that many of the model's values."""
        native = [row[:count] for row in self._reference.native]
        if len(actual) != len(native):
            return Judgement(Finding("mismatch", f"got outputs for {len(actual)} of {len(native)} samples"), {})
        for sample, row in enumerate(actual):
            finding = self._judge_structure(row, sample, count)
            if not finding.passes:
                return Judgement(finding, {})

        actual = [self._in_model_dtypes(row, wanted) for row, wanted in zip(actual, native, strict=True)]
        findings, measured, has_values = [Finding()], [], False
        for output in range(len(native[0])):
            samples = self._samples_with_values(output)
            if not samples:
                continue
            got = [self._got(actual[sample][output], sample, output) for sample in samples]
            findings += [self._located(finding, output) for finding in self._judge_output(got, samples, output)]
            float_model = self._float_model(samples, output)
            got_vector, model_vector = pooled(got, float_model or self._models(samples, output))
            if got_vector.numel() and not _is_index(self._selection(0, output)):
                has_values = True
                if float_model:
                    measured.append(figures(got_vector, model_vector))
        return Judgement(_worst_of(findings), worst_figures(measured), has_values)

    def hidden_share(self) -> float:
        """Return how far a deep quantized model's output may move, as a share of its RMS, and still pass.

        That is twice the quantization noise, which is where the bounds of a long chain end up.
        """
        shares = [0.0]
        for output, lineage in enumerate(self._quantized.lineage if self._quantized else []):
            samples = self._samples_with_values(output)
            if self._quantized and lineage.bits and samples:
                graph = self._from_runs(self._quantized.runs, samples, output)
                graph_vector, model_vector = pooled(graph, self._without_noise(samples, output))
                shares.append(2 * rms(graph_vector - model_vector) / (rms(graph_vector) or 1.0))
        return max(shares)

    def zeros_would_pass(self) -> bool:
        """Return whether a backend that wrote only zeros would pass, although the outputs depend on the inputs."""
        outputs = range(len(self._reference.native[0]))
        places = [(sample, output) for output in outputs for sample in self._samples_with_values(output)]
        if not places:
            return False
        return all(self._is_like_zeros(*place) for place in places) and self._reference.reads_values()

    def _is_like_zeros(self, sample: int, output: int) -> bool:
        model = self._model(sample, output)
        if not model.any():
            return True
        is_noisy = False
        # A large case that passed without the float64 run is close to eager, which mere noise would not be.
        if model.is_floating_point() and (self._reference.has_exact or not self._reference.is_large):
            is_noisy = snr_db(*pooled([model], [self._exact(sample, output)])) < _MOSTLY_NOISE_DB
        return self._judge_unquantized(torch.zeros_like(model), sample, output, thorough=is_noisy).passes

    # The values to compare

    def _samples_with_values(self, output: int) -> list[int]:
        """Return the samples in which an output holds numbers. An empty output is judged on its form alone."""
        values = [row[output] for row in self._reference.native]
        return [sample for sample, value in enumerate(values) if _holds_numbers(value)]

    def _selection(self, sample: int, output: int) -> Selection | None:
        """Return what an output picks from, if ties allow it several answers."""
        if self._quantized and self._quantized.lineage[output].bits:
            return self._quantized.runs[sample].readings.get(output)
        if output not in self._reference.selection_readers:
            return None
        return self._reference.exact[sample].readings.get(output)

    def _comparable(self, value: Any, sample: int, output: int) -> torch.Tensor:
        """Return a value of an output as a real tensor, sorted if its order is free."""
        tensor = _real(value)
        selection = self._selection(sample, output)
        if selection and not selection.is_index:
            return selection.canonical(tensor)
        return tensor

    def _got(self, value: Any, sample: int, output: int) -> torch.Tensor:
        """Return the backend's value in the model's shape. A tensor of one element may stand for a number."""
        return self._comparable(value, sample, output).reshape(self._model(sample, output).shape)

    def _model(self, sample: int, output: int) -> torch.Tensor:
        return self._comparable(self._reference.native[sample][output], sample, output)

    def _models(self, samples: list[int], output: int) -> Samples:
        return [self._model(sample, output) for sample in samples]

    def _float_model(self, samples: list[int], output: int) -> Samples | None:
        """Return the values of the model before any quantization, if they are known."""
        if not self._quantized or not self._quantized.came_quantized:
            return self._models(samples, output)
        rows = self._quantized.float_outputs
        if rows is None:
            return None
        return [self._comparable(rows[sample][output], sample, output) for sample in samples]

    def _without_noise(self, samples: list[int], output: int) -> Samples:
        """Return the values that the quantization noise is measured from."""
        model = self._models(samples, output)
        if not self._quantized or not self._quantized.unrounded:
            return model
        unrounded = self._from_runs(self._quantized.unrounded, samples, output)
        return list(map(_if_same_shape, unrounded, model))

    def _from_runs(self, runs: list[Outputs], samples: list[int], output: int) -> Samples:
        return [self._comparable(runs[sample].values[output], sample, output) for sample in samples]

    def _exact(self, sample: int, output: int) -> torch.Tensor:
        """Return the float64 value. Eager's stands in if the shape depends on the data, and came out otherwise."""
        [exact] = self._from_runs(self._reference.exact, [sample], output)
        return _if_same_shape(exact, self._model(sample, output))

    def _in_model_dtypes(self, row: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
        """Return a row with each of the backend's stand-in dtypes turned back into the model's."""
        values = list(row)
        for output, (got, model) in enumerate(zip(row, wanted, strict=False)):
            if torch.is_tensor(got) and torch.is_tensor(model) and self._stand_ins.get(model.dtype) == got.dtype:
                values[output] = got.to(model.dtype)
        return values

    def _located(self, finding: Finding, output: int) -> Finding:
        """Return a finding that names its output."""
        name = f"output {output}"
        if output >= self._reference.returned:
            position = self._reference.written_inputs[output - self._reference.returned]
            name = f"the value written to input {position}"
        return dataclasses.replace(finding, output=output, worst=finding.worst and f"{name} {finding.worst}")

    # Picking the rule

    def _judge_structure(self, row: Sequence[Any], sample: int, count: int | None) -> Finding:
        """Judge the number, shapes and dtypes of one sample's outputs."""
        wanted = self._reference.native[sample][:count]
        finding = compare_structure(self._in_model_dtypes(row, wanted), wanted)
        if finding.passes or not self._quantized:
            return finding
        graph = self._in_model_dtypes(self._quantized.runs[sample].values[:count], wanted)
        if compare_structure(graph, wanted) == finding:
            return _inherited(finding)
        return finding

    def _judge_output(self, got: Samples, samples: list[int], output: int) -> list[Finding]:
        """Return what each rule says about one output."""
        bits = self._quantized.lineage[output].bits if self._quantized else None
        if bits:
            return self._judge_quantized(got, samples, output, bits)
        return [self._judge_left_in_float(value, sample, output) for value, sample in zip(got, samples, strict=True)]

    # Quantized outputs

    def _judge_quantized(self, got: Samples, samples: list[int], output: int, bits: int) -> list[Finding]:
        """Judge the backend against the quantized graph, and that graph against the float model."""
        assert self._quantized
        graph = self._from_runs(self._quantized.runs, samples, output)
        for quantized, model in zip(graph, self._models(samples, output), strict=True):
            if quantized.shape != model.shape:
                message = f"quantizing changed the output's shape to {quantized.shape} from {model.shape}"
                return [Finding("quant_loss", message, in_quantized_graph=True)]

        findings = self._judge_agreement(got, graph, samples, output)
        if not _all_pass(findings) and not self._selection(samples[0], output):
            # A step, such as `floor`, may have fallen the other way.
            others = [_values_in(self._quantized.other_steps, sample, output) for sample in samples]
            explained = self._judge_agreement(list(map(without_jumps, got, graph, others)), graph, samples, output)
            if _all_pass(explained):
                findings = [dataclasses.replace(finding, worst="") for finding in explained]
        return findings + self._judge_loss(graph, samples, output, bits)

    def _judge_agreement(self, got: Samples, graph: Samples, samples: list[int], output: int) -> list[Finding]:
        """Judge the backend against the quantized graph."""
        assert self._quantized
        if self._model(samples[0], output).is_floating_point():
            agreement = self._judge_float_agreement(got, graph, samples, output)
            return [*map(special_values, got, graph), agreement]
        lineage = self._quantized.lineage[output]
        findings = []
        for value, expected, sample in zip(got, graph, samples, strict=True):
            selection = self._selection(sample, output)
            slack = 0.0
            if selection and lineage.roundings > 1:
                # After a quantized operator the values compared may each be a step off, and so change places.
                slack = 4 * float(selection.source.abs().max()) / 2 ** (lineage.bits or 8)
            findings.append(_judge_exactly(value, expected, selection, slack))
        return findings

    def _judge_float_agreement(self, got: Samples, graph: Samples, samples: list[int], output: int) -> Finding:
        """Judge a dequantized output: by the bounds derived for its chain where there are any, else by fixed ones."""
        assert self._quantized
        lineage, params = self._quantized.lineage[output], self._quantized.params[output]
        step = step_of(graph, params.scale) if params else None
        by_fixed_bounds = judge_agreement(got, graph, self._without_noise(samples, output), lineage, step)

        can_derive = self._quantized.has_fixed_scales and self.dtype == torch.float32
        if is_one_operator(lineage, step) or not can_derive:
            return by_fixed_bounds
        if by_fixed_bounds.passes and not self._rounds_like_graph:  # such a backend may meet either bound
            return by_fixed_bounds

        draws = _DRAWS_IF_LARGE if self._reference.is_large else _DRAWS
        runs = itertools.islice(self._quantized.other_roundings(), draws)
        others = (self._from_runs(run, samples, output) for run in runs)
        by_derived_bounds = judge_chain(got, graph, others, lineage.bits or 8, step)
        # The derived bounds say whether it is wrong. The quantization noise says whether that is gross.
        if by_derived_bounds.passes:
            return by_derived_bounds
        if by_fixed_bounds.passes:
            return dataclasses.replace(by_derived_bounds, verdict="imprecise")
        return by_fixed_bounds

    def _judge_loss(self, graph: Samples, samples: list[int], output: int, bits: int) -> list[Finding]:
        """Judge the quantized graph against the float model: as a whole, and then part by part."""
        model = self._float_model(samples, output)
        if not model or (not model[0].is_floating_point() and self._selection(samples[0], output)):
            return []
        findings = [
            dataclasses.replace(finding, verdict="quant_loss", in_quantized_graph=True)
            for finding in map(special_values, graph, model)
            if not finding.passes
        ]
        whole = judge_loss(graph, model, bits)
        if not whole.passes:
            if not all(self._is_only_noise(sample, output) for sample in samples):
                findings.append(whole)
            return findings
        parts = self._reference.parts.get(output)
        if parts and parts[samples[0]].shape == model[0].shape:
            findings.append(judge_parts(graph, model, [parts[sample] for sample in samples], bits))
        return findings

    def _is_only_noise(self, sample: int, output: int) -> bool:
        """Return whether the model's output is nothing but rounding errors around zero, so that nothing can be lost."""
        if self._quantized and self._quantized.came_quantized:
            return False
        self._exact(sample, output)  # which a large case would otherwise do without
        return bool(self._model(sample, output).any()) and self._is_like_zeros(sample, output)

    # Outputs that nothing quantized

    def _judge_left_in_float(self, actual: torch.Tensor, sample: int, output: int) -> Finding:
        """Judge an output against the float model, and say if the quantized graph fails in the same way.

        A quantizer also rewrites what it does not quantize, so it may have made the fault before any backend.
        """
        finding = self._judge_unquantized(actual, sample, output)
        if finding.passes or not self._quantized:
            return finding
        [graph] = self._from_runs(self._quantized.runs, [sample], output)
        if graph.shape == actual.shape and self._judge_unquantized(graph, sample, output).verdict == finding.verdict:
            return _inherited(finding)
        return finding

    def _judge_unquantized(self, actual: torch.Tensor, sample: int, output: int, thorough: bool = True) -> Finding:
        """Judge an output against the float model. If `thorough`, steps such as `floor` may fall the other way."""
        finding = self._judge_as_it_is(actual, sample, output, thorough)
        if finding.passes or not thorough or self._selection(sample, output):
            return finding
        others = _values_in(self._reference.other_steps(self.dtype), sample, output)
        if not others:
            return finding
        smoothed = without_jumps(actual, self._exact(sample, output), others)
        explained = self._judge_as_it_is(smoothed, sample, output, thorough)
        if explained.passes:
            return dataclasses.replace(explained, worst="")
        return finding

    def _judge_as_it_is(self, actual: torch.Tensor, sample: int, output: int, thorough: bool) -> Finding:
        selection, model = self._selection(sample, output), self._model(sample, output)
        if model.is_floating_point() and not _is_index(selection):
            exact = partial(self._exact, sample, output)
            wanted = Wanted(self._reference, sample, output, model, exact, is_reordered=bool(selection))
            return judge_with_fewest_runs(actual, wanted, self.dtype, thorough)
        slack = 0.0
        if selection and selection.source.is_floating_point():
            # Values that differ by less than the precision are tied too.
            slack = min(limit_for(self.dtype), 8) * torch.finfo(self.dtype).eps * typical(selection.source)
        return _judge_exactly(actual, model, selection, slack)


def _worst_of(findings: list[Finding]) -> Finding:
    """Return the worst finding. If the backend agrees with its graph, that has the ratio of all the outputs."""
    worst = max(findings, key=lambda finding: finding.rank)
    if worst.verdict not in ("pass", "quant_loss"):
        return worst
    if any(finding.has_no_margin for finding in findings):
        return dataclasses.replace(worst, ratio=None)
    if worst.verdict == "quant_loss":
        return dataclasses.replace(worst, ratio=max(finding.ratio or 0.0 for finding in findings))
    return worst


def compare_structure(actual: Sequence[Any], expected: Sequence[Any]) -> Finding:
    if len(actual) != len(expected):
        return Finding("mismatch", f"got {len(actual)} outputs, expected {len(expected)}")
    for output, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        problem = _problem_with_form(got, wanted)
        if problem:
            return Finding("mismatch", f"output {output} {problem}", output=output)
    return Finding()


def _problem_with_form(got: Any, wanted: Any) -> str:
    """Say what is wrong with a value's type, shape or dtype. The text is empty if nothing is."""
    if not isinstance(wanted, torch.Tensor):
        if isinstance(wanted, int | float):
            fits = isinstance(got, int | float) or (isinstance(got, torch.Tensor) and got.numel() == 1)
        else:
            fits = got == wanted
        return "" if fits else f"is {got!r}, expected {wanted!r}"
    if not isinstance(got, torch.Tensor):
        return f"is a {type(got).__name__}, expected a tensor"
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, expected {list(wanted.shape)}"
    if got.dtype != wanted.dtype:
        return f"has dtype {got.dtype}, expected {wanted.dtype}"
    return ""


def _judge_exactly(actual: torch.Tensor, expected: torch.Tensor, selection: Selection | None, slack: float) -> Finding:
    """Judge values that must be equal, or indices that must pick values within `slack` of the right ones."""
    if selection and selection.is_index:
        return wrong_elements(actual, expected, selection.wrong(actual, expected, slack), "indices")
    return wrong_elements(actual, expected, actual != expected, "values")


def _inherited(finding: Finding) -> Finding:
    """Return a finding that says that the quantized graph has the same fault."""
    return dataclasses.replace(finding, message=f"{AFTER_QUANTIZING} {finding.message}", in_quantized_graph=True)


def _all_pass(findings: list[Finding]) -> bool:
    return all(finding.passes for finding in findings)


def _is_index(selection: Selection | None) -> bool:
    return selection is not None and selection.is_index


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() > 0
    return isinstance(value, int | float)


def _real(value: Any) -> torch.Tensor:
    """Return a number or a tensor as a real tensor. Complex numbers become pairs."""
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    tensor = torch.as_tensor(value)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def _values_in(runs: list[list[Outputs]], sample: int, output: int) -> list[torch.Tensor]:
    """Return what each of several runs gave for one output of one sample."""
    return [_real(run[sample].values[output]) for run in runs]


def _if_same_shape(preferred: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
    return preferred if preferred.shape == otherwise.shape else otherwise
