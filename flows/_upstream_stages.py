"""Our stages, carried out by the `Tester` of one of ExecuTorch's own flows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from executorch.backends.test.harness.stages import Serialize, Stage, StageType
from torch.utils import _pytree as pytree

from etsuite.cases.case import Inputs, Subject
from etsuite.evaluator.nodes import count
from etsuite.evaluator.replay import with_same_strides
from etsuite.flow.definition import Runner, Trial
from etsuite.flow.products import Lowering, Split
from etsuite.flow.progress import Stop
from etsuite.flow.runners import HostRuntime
from etsuite.flows._common import split_by_kernels
from etsuite.pipeline import stages
from etsuite.reports.results.record import Evidence


class Harness:
    """One case's tester. Its methods are the stages, and `runner` executes what they made."""

    def __init__(self, flow: Any, trial: Trial) -> None:
        self._flow, self._trial = flow, trial
        self._tester = flow.tester_factory(trial.subject.module, with_same_strides(trial.subject.samples[0]))

    def quantize(self) -> None:
        trial, tester = self._trial, self._tester
        calibration = with_same_strides(list(trial.subject.calibration or trial.subject.samples))
        run_stage = tester._run_stage

        # Left alone, a stage calibrates on the first sample only, and clips the others. A tester that makes its
        # own stage shows it nowhere but here.
        def run_calibrated(stage: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(stage, "calibration_samples", ()) is None:
                stage.calibration_samples = calibration
            return run_stage(stage, *args, **kwargs)

        values = pytree.tree_leaves([trial.reference.native, calibration])
        if not all(value.isfinite().all() for value in values if hasattr(value, "isfinite")):
            raise Stop("unsupported", "quantized integers cannot hold NaN or an infinity")
        tester._run_stage = run_calibrated
        try:
            tester.quantize(self._flow.quantize_stage_factory() if self._flow.quantize_stage_factory else None)
        finally:
            del tester._run_stage
        trial.quantized_module = tester.get_artifact()
        trial.result.unchecked.append("The quantizer's rewrites were not checked: ExecuTorch's harness hides them.")

    def export(self) -> None:
        trial, tester = self._trial, self._tester
        tester.export(tester._get_default_stage(StageType.EXPORT, dynamic_shapes=trial.subject.dynamic_shapes))
        trial.program = tester.get_artifact()

    def lower(self) -> None:
        trial = self._trial
        self._tester.to_edge_transform_and_lower()
        edge = _Edge(self._tester)
        if self._flow.is_delegated:
            trial.lowering = Lowering(edge)
        elif self._flow.quantize:  # quantized, yet no delegate: it has kernels of its own
            trial.lowering = Lowering(edge, split_by_kernels(edge))
        else:
            trial.lowering = Lowering(edge, Split(taken=[], left=[], acted=True))

    def serialize(self) -> None:
        stages.serialize(self._trial)
        if self._flow.supports_serialize:
            self._tester.serialize()

    def runner(self) -> Runner:
        stage = self._tester.stages[self._tester.cur]
        on_host = type(stage).run_artifact is Serialize.run_artifact
        return HostRuntime() if on_host else _StageRunner(stage)


def adapt_inputs(flow: Any, subject: Subject) -> Subject:
    """A tester may change the layout of its inputs, and its program then expects that one."""
    examples = pytree.tree_leaves(
        flow.tester_factory(subject.module, with_same_strides(subject.samples[0])).example_inputs
    )

    def like(value: Any, example: Any) -> Any:
        differs = hasattr(value, "shape") and value.shape == example.shape and value.stride() != example.stride()
        return example.new_empty_strided(example.shape, example.stride()).copy_(value) if differs else value

    def laid_out(sample: Inputs) -> Inputs:
        leaves, structure = pytree.tree_flatten(sample)
        return pytree.tree_unflatten(list(map(like, leaves, examples)), structure)

    return replace(
        subject, samples=[*map(laid_out, subject.samples)], calibration=[*map(laid_out, subject.calibration)]
    )


class _Edge:
    """The tester's lowered program. Only the tester knows the options that its backend is serialized with."""

    def __init__(self, tester: Any) -> None:
        self._tester, self._manager = tester, tester.get_artifact()

    def to_executorch(self, _config: Any = None) -> Any:
        return self._tester.to_executorch().get_artifact()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)


@dataclass(frozen=True)
class _StageRunner:
    """The backend's own way to run: a simulator or device behind `Serialize`, else a model of it in eager."""

    stage: Any
    name = "the stage of ExecuTorch's tester"

    @property
    def evidence(self) -> Evidence:
        return "emulator" if isinstance(self.stage, Serialize) else "reference"

    def unavailable(self, trial: Trial) -> str | None:
        # The base class would evaluate each delegate's original graph in eager, which says nothing of the backend.
        return "the flow has no way to run a delegate" if type(self.stage).run_artifact is Stage.run_artifact else None

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        structure = pytree.tree_structure(trial.subject.samples[0])
        try:
            outputs = [self.stage.run_artifact(pytree.tree_unflatten(sample, structure)) for sample in samples]
        except FileNotFoundError as error:
            if "arm_executor_runner" not in str(error):
                raise
            trial.note_execution(evidence="none", runner="")
            raise Stop("lowered", "ExecuTorch's Arm test runner is not built") from error
        if self.evidence == "reference":
            trial.result.eager_ops = list(count(trial.require_lowering().on_cpu))
        return [pytree.tree_leaves(values) for values in outputs]
