"""The case as the walk needs it: its inputs, and the oracle's word on an answer."""

import functools
from itertools import islice

from etsuite.explain.capture.answers import Answer
from etsuite.explain.capture.evaluation import Evaluation
from etsuite.explain.capture.recorder import State, Step
from etsuite.explain.dialect import Dialect
from etsuite.flow.definition import Trial
from etsuite.oracle import qdq
from etsuite.oracle.judge import Oracle
from etsuite.pipeline import quantized_io
from etsuite.pipeline.stages import oracle_for

_IN_FLOAT = ("reference", "quantize")  # the stages whose graphs start as the float model


class Subject:
    def __init__(self, trial: Trial, output: int | None) -> None:
        self.trial, self.output = trial, output  # the position of the wrong output, if it is known
        self.dialect: Dialect = trial.flow.dialect() if trial.flow.dialect else Dialect()

    def run(self, evaluation: Evaluation, state: State, samples: int | None = None) -> Answer:
        """Return what the program gives, as it is in this state, for the first so many samples."""
        trial = self.trial
        takes_floats = state.outer.stage in _IN_FLOAT
        rows = []
        for sample in trial.reference.samples[:samples]:
            inputs = iter(sample if takes_floats else quantized_io.quantize_inputs(trial, sample))
            row = []
            for call in trial.traits.calls:
                given = list(islice(inputs, call.inputs))
                row += evaluation.call(call.method, state.methods[call.method], given, trial.reference.written_inputs)
            rows.append(row if takes_floats else quantized_io.dequantize_outputs(trial, row))
        return rows

    def problem_with(self, answer: Answer, outer: Step) -> str:
        """Empty if the answer is right. What quantizing costs is no fault of any pass."""
        trial = self.trial
        if outer.stage in _IN_FLOAT and not self._is_rounded(outer):
            oracle = Oracle(trial.reference, "float32", None, trial.flow.output_dtypes)
        elif self._is_rounded(outer) and trial.quantized_reference is None:
            raise NotImplementedError("there is no quantized graph to compare it with")
        else:
            oracle = oracle_for(trial)
        finding = oracle.judge(answer).finding
        return "" if finding.verdict in ("pass", "quant_loss") else finding.message

    def backend_answer(self) -> Answer | None:
        """A runner may leave out the inputs that the program writes. Those are then taken to be right."""
        rows, reference = self.trial.outputs, self.trial.reference
        if rows and all(len(row) == reference.returned for row in rows):
            return [[*row, *right[len(row) :]] for row, right in zip(rows, reference.native, strict=False)]
        return rows

    def right(self, outer: Step | None) -> Answer:
        quantized = self.trial.quantized_reference
        if quantized and outer and self._is_rounded(outer):
            return [run.values for run in quantized.runs]
        return self.trial.reference.native

    def _is_rounded(self, outer: Step) -> bool:
        if outer.stage in _IN_FLOAT:
            return sum(map(qdq.is_qdq, outer.graph.graph.nodes)) > self._own_roundings
        return self.trial.quantized_reference is not None

    @functools.cached_property
    def _own_roundings(self) -> int:
        return sum(map(qdq.is_qdq, self.trial.reference.replay.graph.nodes))
