"""The case as the walk needs it: its inputs, and the oracle's word on an answer."""

import functools
from typing import Any

from etsuite.explain.answers import Answer
from etsuite.explain.dialect import Dialect
from etsuite.explain.evaluation import Evaluation
from etsuite.explain.watch import Step
from etsuite.oracle import qdq
from etsuite.oracle.judge import Oracle
from etsuite.pipeline import quantized_io
from etsuite.pipeline.trial import Trial


class Subject:
    def __init__(self, trial: Trial, output: int | None) -> None:
        self.trial, self.output = trial, output  # the position of the wrong output, if it is known
        self.dialect: Dialect = trial.flow.dialect() if trial.flow.dialect else Dialect()

    def run(self, evaluation: Evaluation, outer: Step, samples: int | None = None) -> Answer:
        trial = self.trial
        inputs: Any = trial.reference.samples[:samples]
        written = getattr(trial.reference, "written_inputs", ())
        if outer.stage in ("reference", "quantize"):
            return evaluation.run(outer.graph, inputs, written)
        rows = evaluation.run(outer.graph, [quantized_io.quantize_inputs(trial, row) for row in inputs], written)
        return [quantized_io.dequantize_outputs(trial, row) for row in rows]

    def problem_with(self, answer: Answer, outer: Step) -> str:
        """Empty if the answer is right. What quantizing costs is no fault of any pass."""
        quantized = self.trial.quantized_reference if self._is_rounded(outer) else None
        if self._is_rounded(outer) and quantized is None:
            raise NotImplementedError("there is no quantized graph to compare it with")
        finding = Oracle(self.trial.reference, self.trial.flow.precision, quantized).judge(answer).finding
        return "" if finding.verdict in ("pass", "quant_loss") else finding.message

    def right(self, outer: Step | None) -> Answer:
        quantized = self.trial.quantized_reference
        if quantized and outer and self._is_rounded(outer):
            return [run.values for run in quantized.runs]
        return self.trial.reference.native

    def _is_rounded(self, outer: Step) -> bool:
        if outer.stage in ("reference", "quantize"):
            return sum(map(qdq.is_qdq, outer.graph.graph.nodes)) > self._own_roundings
        return self.trial.quantized_reference is not None

    @functools.cached_property
    def _own_roundings(self) -> int:
        return sum(map(qdq.is_qdq, self.trial.reference.replay.graph.nodes))
