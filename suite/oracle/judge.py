"""Judges every output of every sample, and picks the rule that fits each."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etsuite.evaluator.replay import Outputs, Replay, op_name
from etsuite.oracle import near_ties, qdq
from etsuite.oracle.finding import Finding, figures, pooled, snr_db, special_values, wrong_elements
from etsuite.oracle.floats import judge_float, limit_for, typical
from etsuite.oracle.quantized import is_one_operator, judge_agreement, judge_chain, judge_loss, judge_parts
from etsuite.oracle.reference import Reference
from etsuite.oracle.rounding import Adjusting, with_other_steps, without_jumps
from etsuite.oracle.ties import Selection
from etsuite.reports.results.record import AFTER_QUANTIZING

_MOSTLY_NOISE_DB = 40.0  # where eager is further than this from float64, an output may be nothing but rounding errors
_DRAWS, _DRAWS_IF_LARGE = 32, 12  # of other roundings


class QuantizedReference:
    """What the quantized graph gives in eager, and how each of its outputs was quantized.

    A model that came quantized has no float model to measure its noise against, so its unrounded graph stands in.
    """

    def __init__(self, replay: Replay, samples: Sequence[Sequence[Any]], *, came_quantized: bool = False) -> None:
        self._replay, self._samples = replay, samples
        self.runs = replay.run(samples)
        self.unrounded = replay.run(samples, qdq.Unrounded) if came_quantized else None
        self.ops = {op_name(node) for node in replay.graph.nodes} - {""}
        lineages = qdq.lineages(replay.graph)
        self.lineage = [lineages.get(node, qdq.Lineage()) for node in replay.output_nodes]
        self.params = [qdq.static_params(node) for node in replay.output_nodes]
        self.has_fixed_scales = near_ties.has_fixed_scales(replay.graph)
        self._drawn: list[list[Outputs]] = []
        self._draws = near_ties.runs_with_other_roundings(replay, samples)

    def other_roundings(self) -> Iterator[list[Outputs]]:
        """Runs in which the roundings near a tie go the other way. Each is made once, when it is first wanted."""
        for number in itertools.count():
            if number == len(self._drawn):
                self._drawn.append(next(self._draws))
            yield self._drawn[number]

    @functools.cached_property
    def other_steps(self) -> list[list[Outputs]]:
        def run(adjust: Any) -> list[Outputs]:
            return self._replay.run(self._samples, functools.partial(Adjusting, adjust=adjust))

        return with_other_steps(self._replay, run, torch.float32)


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    figures: dict[str, float]  # the worst over the outputs, against the float model


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _structure(actual: Sequence[Any], expected: Sequence[Any]) -> Finding | None:
    if len(actual) != len(expected):
        return Finding("mismatch", f"got {len(actual)} outputs, expected {len(expected)}")
    problems = ((at, _form(*pair)) for at, pair in enumerate(zip(actual, expected, strict=True)))
    return next((Finding("mismatch", f"output {at} {problem}", output=at) for at, problem in problems if problem), None)


def _form(got: Any, wanted: Any) -> str:
    if not isinstance(wanted, torch.Tensor):
        scalar = isinstance(got, int | float) or (isinstance(got, torch.Tensor) and got.numel() == 1)
        fits = scalar if isinstance(wanted, int | float) else got == wanted
        return "" if fits else f"is {got!r}, expected {wanted!r}"
    if not isinstance(got, torch.Tensor):
        return f"is a {type(got).__name__}, expected a tensor"
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, expected {list(wanted.shape)}"
    return f"has dtype {got.dtype}, expected {wanted.dtype}" if got.dtype != wanted.dtype else ""


def _all_pass(findings: list[Finding]) -> bool:
    return all(finding.verdict == "pass" for finding in findings)


def _inherited(finding: Finding) -> Finding:
    return dataclasses.replace(finding, message=f"{AFTER_QUANTIZING} {finding.message}", in_quantized_graph=True)


def _real(value: Any, selection: Selection | None) -> torch.Tensor:
    tensor = _tensor(value)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return selection.canonical(tensor) if selection and not selection.is_index else tensor


def _judge_exactly(actual: torch.Tensor, expected: torch.Tensor, selection: Selection | None, slack: float) -> Finding:
    if selection and selection.is_index:
        return wrong_elements(actual, expected, selection.wrong(actual, expected, slack), "indices")
    return wrong_elements(actual, expected, actual != expected, "values")


class Oracle:
    """`output_dtypes` maps a dtype to the one that the backend is meant to return in its place.

    A backend that `rounds_like_graph` rounds a value wherever the quantized graph does, and computes in integers.
    """

    def __init__(
        self,
        reference: Reference,
        precision: str,
        quantized: QuantizedReference | None = None,
        output_dtypes: Mapping[str, str] | None = None,
        rounds_like_graph: bool = True,
    ) -> None:
        self._reference, self._rounds_like_graph = reference, rounds_like_graph
        self._quantized = quantized
        self._stand_ins = {getattr(torch, old): getattr(torch, new) for old, new in (output_dtypes or {}).items()}
        dtypes = (reference.dtype, getattr(torch, precision))
        # A float64 case keeps its own precision, unless the flow says that it computes in half.
        self.dtype = reference.dtype if precision == "float32" else max(dtypes, key=lambda d: torch.finfo(d).eps)

    def judge(self, actual: Sequence[Sequence[Any]], count: int | None = None) -> Judgement:
        """With `count`, only that many values of each row are expected and judged."""
        native = [row[:count] for row in self._reference.native]
        if len(actual) != len(native):
            return Judgement(Finding("mismatch", f"got outputs for {len(actual)} of {len(native)} samples"), {})
        actual = [self._in_model_dtypes(*rows) for rows in zip(actual, native, strict=True)]
        for n, (got, wanted) in enumerate(zip(actual, native, strict=True)):
            if problem := _structure(got, wanted):
                graph = self._quantized and self._in_model_dtypes(self._quantized.runs[n].values[:count], wanted)
                return Judgement(_inherited(problem) if graph and _structure(graph, wanted) == problem else problem, {})
        findings, measured = [Finding()], []
        for at in range(len(native[0])):
            if samples := self._samples_with_values(at):
                got = [_real(actual[n][at], self._selection(n, at)).reshape(self._model(n, at).shape) for n in samples]
                findings += [self._located(finding, at) for finding in self._judge_output(got, samples, at)]
                vectors = pooled(got, [self._model(n, at) for n in samples])
                if vectors[0].numel() and not ((selection := self._selection(0, at)) and selection.is_index):
                    measured.append(figures(*vectors))
        worst = {
            name: (min if name in ("snr_db", "cosine") else max)(row[name] for row in measured)
            for name in (measured[0] if measured else ())
        }
        finding = max(findings, key=lambda finding: finding.rank)
        if finding.verdict == "quant_loss":
            finding = dataclasses.replace(finding, ratio=max(f.ratio or 0.0 for f in findings))
        return Judgement(finding, worst)

    def zeros_would_pass(self) -> bool:
        """True if a backend that wrote nothing but zeros would pass, although the outputs depend on the inputs."""
        pairs = [(n, at) for at in range(len(self._reference.native[0])) for n in self._samples_with_values(at)]
        return bool(pairs) and all(self._is_like_zeros(*pair) for pair in pairs) and self._reference.reads_values()

    def _is_like_zeros(self, n: int, at: int) -> bool:
        if not (model := self._model(n, at)).any():
            return True
        noisy = model.is_floating_point() and snr_db(*pooled([model], [self._exact(n, at)])) < _MOSTLY_NOISE_DB
        return self._judge_unquantized(torch.zeros_like(model), n, at, thorough=noisy).verdict == "pass"

    def _in_model_dtypes(self, row: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
        values = list(row)
        for at, (got, model) in enumerate(zip(row, wanted, strict=False)):
            if torch.is_tensor(got) and torch.is_tensor(model) and self._stand_ins.get(model.dtype) == got.dtype:
                values[at] = got.to(model.dtype)
        return values

    def _located(self, finding: Finding, at: int) -> Finding:
        name = f"output {at}"
        if at >= self._reference.returned:
            name = f"the value written to input {self._reference.written_inputs[at - self._reference.returned]}"
        return dataclasses.replace(finding, output=at, worst=finding.worst and f"{name} {finding.worst}")

    def _samples_with_values(self, at: int) -> list[int]:
        values = [outputs[at] for outputs in self._reference.native]
        return [n for n, v in enumerate(values) if isinstance(v, torch.Tensor | int | float) and _tensor(v).numel()]

    def _runs(self, at: int) -> list[Outputs]:
        return self._quantized.runs if self._quantized and self._quantized.lineage[at].bits else self._reference.exact

    def _selection(self, n: int, at: int) -> Selection | None:
        return self._runs(at)[n].selections.get(at)

    def _model(self, n: int, at: int) -> torch.Tensor:
        return _real(self._reference.native[n][at], self._selection(n, at))

    def _exact(self, n: int, at: int) -> torch.Tensor:
        exact, native = _real(self._reference.exact[n].values[at], self._selection(n, at)), self._model(n, at)
        return exact if exact.shape == native.shape else native

    def _judge_output(self, got: list[torch.Tensor], samples: list[int], at: int) -> list[Finding]:
        if not (quantized := self._quantized) or not (bits := quantized.lineage[at].bits):
            return [self._judge_left_in_float(value, n, at) for value, n in zip(got, samples, strict=True)]
        graph = [_real(quantized.runs[n].values[at], self._selection(n, at)) for n in samples]
        model = [self._model(n, at) for n in samples]
        if shapes := [(g.shape, m.shape) for g, m in zip(graph, model, strict=True) if g.shape != m.shape]:
            message = "quantizing changed the output's shape to {} from {}".format(*shapes[0])
            return [Finding("quant_loss", message, in_quantized_graph=True)]
        findings = self._judge_agreement(got, graph, samples, at)
        if not _all_pass(findings) and not self._selection(samples[0], at):
            others = [[_real(run[n].values[at], None) for run in quantized.other_steps] for n in samples]
            explained = self._judge_agreement(list(map(without_jumps, got, graph, others)), graph, samples, at)
            findings = [dataclasses.replace(f, worst="") for f in explained] if _all_pass(explained) else findings
        return findings + self._judge_loss(graph, model, samples, at, bits)

    def _judge_agreement(
        self, got: list[torch.Tensor], graph: list[torch.Tensor], samples: list[int], at: int
    ) -> list[Finding]:
        assert self._quantized
        lineage, params, unrounded = self._quantized.lineage[at], self._quantized.params[at], self._quantized.unrounded
        model = [self._model(n, at) for n in samples]
        if model[0].is_floating_point():
            if unrounded:
                stand_ins = [_real(unrounded[n].values[at], self._selection(n, at)) for n in samples]
                model = [new if new.shape == old.shape else old for new, old in zip(stand_ins, model, strict=True)]
            step = params.scale if params else None
            agreement = judge_agreement(got, graph, model, lineage, step)
            derivable = self._quantized.has_fixed_scales and self.dtype == torch.float32
            wanted = self._rounds_like_graph or agreement.verdict != "pass"
            if derivable and wanted and not is_one_operator(lineage, step):
                agreement = self._judge_chain(got, graph, samples, at, step, agreement)
            return [*map(special_values, got, graph), agreement]
        findings = []
        for value, expected, n in zip(got, graph, samples, strict=True):
            selection = self._selection(n, at)
            # After a quantized operator the values compared may each be a step off, and so change places.
            spread = float(selection.source.abs().max()) if selection and lineage.roundings > 1 else 0.0
            findings.append(_judge_exactly(value, expected, selection, 4 * spread / 2 ** (lineage.bits or 8)))
        return findings

    def _judge_chain(
        self,
        got: list[torch.Tensor],
        graph: list[torch.Tensor],
        samples: list[int],
        at: int,
        step: float | None,
        by_noise: Finding,
    ) -> Finding:
        """The derived bounds say whether it is wrong. The quantization noise says whether that is gross."""
        assert self._quantized
        draws = itertools.islice(
            self._quantized.other_roundings(), _DRAWS_IF_LARGE if self._reference.is_large else _DRAWS
        )
        others = ([_real(run[n].values[at], self._selection(n, at)) for n in samples] for run in draws)
        finding = judge_chain(got, graph, others, self._quantized.lineage[at].bits or 8, step)
        if finding.verdict == "pass":
            return finding
        return by_noise if by_noise.verdict != "pass" else dataclasses.replace(finding, verdict="imprecise")

    def _judge_loss(
        self, graph: list[torch.Tensor], model: list[torch.Tensor], samples: list[int], at: int, bits: int
    ) -> list[Finding]:
        if not model[0].is_floating_point() and self._selection(samples[0], at):
            return []
        specials = [f for f in map(special_values, graph, model) if f.verdict != "pass"]
        findings = [dataclasses.replace(f, verdict="quant_loss", in_quantized_graph=True) for f in specials]
        whole = judge_loss(graph, model, bits)
        if whole.verdict != "pass":
            has_signal = any(not self._model(n, at).any() or not self._is_like_zeros(n, at) for n in samples)
            return [*findings, whole] if has_signal else findings
        if (parts := self._reference.parts.get(at)) and parts[samples[0]].shape == model[0].shape:
            findings.append(judge_parts(graph, model, [parts[n] for n in samples], bits))
        return findings

    def _judge_left_in_float(self, actual: torch.Tensor, n: int, at: int) -> Finding:
        """A quantizer also rewrites what it does not quantize, and may have made the fault before any backend."""
        finding = self._judge_unquantized(actual, n, at)
        if finding.verdict == "pass" or not self._quantized:
            return finding
        graph = _real(self._quantized.runs[n].values[at], self._selection(n, at))
        if graph.shape == actual.shape and self._judge_unquantized(graph, n, at).verdict == finding.verdict:
            return _inherited(finding)
        return finding

    def _judge_unquantized(self, actual: torch.Tensor, n: int, at: int, thorough: bool = True) -> Finding:
        finding = self._judge_as_it_is(actual, n, at, thorough)
        if finding.verdict == "pass" or not thorough or self._selection(n, at):
            return finding
        others = [_real(run[n].values[at], None) for run in self._reference.other_steps(self.dtype)]
        if not others:
            return finding
        explained = self._judge_as_it_is(without_jumps(actual, self._exact(n, at), others), n, at, thorough)
        return dataclasses.replace(explained, worst="") if explained.verdict == "pass" else finding

    def _judge_as_it_is(self, actual: torch.Tensor, n: int, at: int, thorough: bool) -> Finding:
        selection, native = self._selection(n, at), self._model(n, at)
        if not native.is_floating_point() or (selection and selection.is_index):
            slack = 0.0
            if selection and selection.source.is_floating_point():
                # Values that differ by less than the precision are tied too.
                slack = min(limit_for(self.dtype), 8) * torch.finfo(self.dtype).eps * typical(selection.source)
            return _judge_exactly(actual, native, selection, slack)
        reference, exact = self._reference, self._exact(n, at)

        def judged(*slopes: torch.Tensor | None) -> Finding:
            usable = [slope for slope in slopes if slope is not None and slope.shape == native.shape and not selection]
            slope = torch.stack(usable).amax(0) if usable else None
            return judge_float(actual, native, exact, slope, self.dtype, reference.longest_sum)

        # The slopes cost two float64 runs a draw and can only widen the bound, so a clear pass does without.
        finding = judged()
        clear = finding.verdict == "pass" and (finding.ratio or 0.0) < 0.25
        if clear or finding.ratio is None or (not thorough and reference.is_large):
            return finding
        finding = judged(reference.slopes[n][at])
        if finding.verdict == "pass" or not thorough:
            return finding
        return judged(reference.slopes[n][at], reference.inner_slopes[n][at])
