"""Judges every output of every sample, and picks the rule that fits each."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etsuite.oracle import qdq
from etsuite.oracle.finding import Finding, figures, pooled, special_values, wrong_elements
from etsuite.oracle.floats import judge_float, limit_for, typical
from etsuite.oracle.quantized import judge_agreement, judge_loss
from etsuite.oracle.reference import Reference
from etsuite.oracle.replay import Outputs, Replay
from etsuite.oracle.ties import Selection
from etsuite.reports.record import AFTER_QUANTIZING


class QuantizedReference:
    """What the quantized graph gives in eager, and how each of its outputs was quantized."""

    def __init__(self, replay: Replay, samples: Sequence[Sequence[Any]]) -> None:
        self.runs = replay.run(samples)
        lineages = qdq.lineages(replay.graph)
        self.lineage = [lineages.get(node, qdq.Lineage()) for node in replay.output_nodes]
        self.params = [qdq.static_params(node) for node in replay.output_nodes]


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    figures: dict[str, float]  # the worst over the outputs, against the float model


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _structure(actual: Sequence[Any], expected: Sequence[Any]) -> str:
    if len(actual) != len(expected):
        return f"got {len(actual)} outputs, expected {len(expected)}"
    for at, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            scalar = isinstance(got, int | float) or (isinstance(got, torch.Tensor) and got.numel() == 1)
            if not (scalar if isinstance(wanted, int | float) else got == wanted):
                return f"output {at} is {got!r}, expected {wanted!r}"
        elif not isinstance(got, torch.Tensor):
            return f"output {at} is a {type(got).__name__}, expected a tensor"
        elif got.shape != wanted.shape:
            return f"output {at} has shape {list(got.shape)}, expected {list(wanted.shape)}"
        elif got.dtype != wanted.dtype:
            return f"output {at} has dtype {got.dtype}, expected {wanted.dtype}"
    return ""


def _real(value: Any, selection: Selection | None) -> torch.Tensor:
    tensor = _tensor(value)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return selection.canonical(tensor) if selection and not selection.is_index else tensor


def _judge_exactly(actual: torch.Tensor, expected: torch.Tensor, selection: Selection | None, slack: float) -> Finding:
    if selection and selection.is_index:
        return wrong_elements(actual, expected, selection.wrong(actual, expected, slack), "indices")
    return wrong_elements(actual, expected, actual != expected, "values")


class Oracle:
    def __init__(self, reference: Reference, precision: str, quantized: QuantizedReference | None = None) -> None:
        self._reference = reference
        self._quantized = quantized
        dtypes = (reference.dtype, getattr(torch, precision))
        # A float64 case keeps its own precision, unless the flow says that it computes in half.
        self._dtype = reference.dtype if precision == "float32" else max(dtypes, key=lambda d: torch.finfo(d).eps)

    def judge(self, actual: Sequence[Sequence[Any]]) -> Judgement:
        native = self._reference.native
        if len(actual) != len(native):
            return Judgement(Finding("mismatch", f"got outputs for {len(actual)} of {len(native)} samples"), {})
        for n, (got, wanted) in enumerate(zip(actual, native, strict=True)):
            if problem := _structure(got, wanted):
                inherited = self._quantized and _structure(self._quantized.runs[n].values, wanted) == problem
                return Judgement(Finding("mismatch", f"{AFTER_QUANTIZING} {problem}" if inherited else problem), {})
        findings, measured = [Finding()], []
        for at in range(len(native[0])):
            if samples := self._samples_with_values(at):
                got = [_real(actual[n][at], self._selection(n, at)).reshape(self._model(n, at).shape) for n in samples]
                findings += [
                    dataclasses.replace(finding, worst=finding.worst and f"output {at} {finding.worst}")
                    for finding in self._judge_output(got, samples, at)
                ]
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
        for n, at in pairs:
            zeros = torch.zeros_like(model := self._model(n, at))
            if model.any() and self._judge_unquantized(zeros, n, at, thorough=False).verdict != "pass":
                return False
        return bool(pairs) and self._reference.reads_values()

    def _samples_with_values(self, at: int) -> list[int]:
        values = [outputs[at] for outputs in self._reference.native]
        return [n for n, v in enumerate(values) if isinstance(v, torch.Tensor | int | float) and _tensor(v).numel()]

    def _runs(self, at: int) -> list[Outputs]:
        return self._quantized.runs if self._quantized and self._quantized.lineage[at].bits else self._reference.exact

    def _selection(self, n: int, at: int) -> Selection | None:
        return self._runs(at)[n].selections.get(at)

    def _model(self, n: int, at: int) -> torch.Tensor:
        return _real(self._reference.native[n][at], self._selection(n, at))

    def _judge_output(self, got: list[torch.Tensor], samples: list[int], at: int) -> list[Finding]:
        if not self._quantized or not (bits := self._quantized.lineage[at].bits):
            return [self._judge_left_in_float(value, n, at) for value, n in zip(got, samples, strict=True)]
        graph = [_real(self._quantized.runs[n].values[at], self._selection(n, at)) for n in samples]
        model = [self._model(n, at) for n in samples]
        if shapes := [(g.shape, m.shape) for g, m in zip(graph, model, strict=True) if g.shape != m.shape]:
            return [Finding("quant_loss", "quantizing changed the output's shape to {} from {}".format(*shapes[0]))]
        lineage, params = self._quantized.lineage[at], self._quantized.params[at]
        if model[0].is_floating_point():
            specials = [special_values(a, g) for a, g in zip(got, graph, strict=True)]
            agreement = judge_agreement(got, graph, model, lineage, params.scale if params else None)
            lost = [special_values(g, m) for g, m in zip(graph, model, strict=True)]
            lost = [dataclasses.replace(f, verdict="quant_loss") for f in lost if f.verdict != "pass"]
            return [*specials, agreement, *lost, judge_loss(graph, model, bits)]
        findings = []
        for value, expected, n in zip(got, graph, samples, strict=True):
            selection = self._selection(n, at)
            # After a quantized operator the values compared may each be a step off, and so change places.
            spread = float(selection.source.abs().max()) if selection and lineage.roundings > 1 else 0.0
            findings.append(_judge_exactly(value, expected, selection, 4 * spread / 2**bits))
        return findings if self._selection(samples[0], at) else [*findings, judge_loss(graph, model, bits)]

    def _judge_left_in_float(self, actual: torch.Tensor, n: int, at: int) -> Finding:
        """A quantizer also rewrites what it does not quantize, and may have made the fault before any backend."""
        finding = self._judge_unquantized(actual, n, at)
        if finding.verdict == "pass" or not self._quantized:
            return finding
        graph = _real(self._quantized.runs[n].values[at], self._selection(n, at))
        if graph.shape == actual.shape and self._judge_unquantized(graph, n, at).verdict == finding.verdict:
            return dataclasses.replace(finding, message=f"{AFTER_QUANTIZING} {finding.message}")
        return finding

    def _judge_unquantized(self, actual: torch.Tensor, n: int, at: int, thorough: bool = True) -> Finding:
        selection, native = self._selection(n, at), self._model(n, at)
        if not native.is_floating_point() or (selection and selection.is_index):
            slack = 0.0
            if selection and selection.source.is_floating_point():
                # Values that differ by less than the precision are tied too.
                slack = min(limit_for(self._dtype), 8) * torch.finfo(self._dtype).eps * typical(selection.source)
            return _judge_exactly(actual, native, selection, slack)
        exact = _real(self._reference.exact[n].values[at], selection)
        exact = exact if exact.shape == native.shape else native
        terms = self._reference.longest_sum
        finding = judge_float(actual, native, exact, None, self._dtype, terms)
        # The slopes cost two float64 runs a draw and can only widen the bound, so a clear pass does without.
        clear = finding.verdict == "pass" and (finding.ratio or 0.0) < 0.25
        if clear or finding.ratio is None or (not thorough and self._reference.is_large):
            return finding
        slope = self._reference.slopes[n][at]
        usable = slope is not None and slope.shape == native.shape and not selection
        return judge_float(actual, native, exact, slope, self._dtype, terms) if usable else finding
