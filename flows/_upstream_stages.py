"""Our stages, carried out by the `Tester` of one of ExecuTorch's own flows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from executorch.backends.test.harness.stages import Serialize, Stage, StageType
from torch.utils import _pytree as pytree

from etsuite.flow.definition import Runner
from etsuite.flow.runners import HostRuntime
from etsuite.flows._common import credit_own_kernels
from etsuite.oracle.replay import fresh
from etsuite.pipeline import stages
from etsuite.pipeline.trial import Stop, Trial
from etsuite.reports.record import Evidence


class Harness:
    """One case's tester. Its methods are the stages, and `runner` executes what they made."""

    def __init__(self, flow: Any, trial: Trial) -> None:
        self._flow, self._trial = flow, trial
        self._tester = flow.tester_factory(trial.subject.module, fresh(trial.subject.samples[0]))
        # A tester may change the layout of its inputs, and its program then expects that one.
        self._examples = pytree.tree_leaves(self._tester.example_inputs)

    def quantize(self) -> None:
        trial, tester = self._trial, self._tester
        calibration = [self._laid_out(sample) for sample in trial.subject.calibration or trial.subject.samples]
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
        trial.reference.samples = [self._laid_out(sample) for sample in trial.reference.samples]
        tester.export(tester._get_default_stage(StageType.EXPORT, dynamic_shapes=trial.subject.dynamic_shapes))
        trial.program = tester.get_artifact()

    def lower(self) -> None:
        trial = self._trial
        self._tester.to_edge_transform_and_lower()
        trial.edge = _Edge(self._tester)
        if self._flow.is_delegated:
            return
        if self._flow.quantize:  # quantized, yet no delegate: it has kernels of its own
            credit_own_kernels(trial)
        else:
            trial.acted, trial.result.credited = True, list(trial.result.about)

    def serialize(self) -> None:
        stages.serialize(self._trial)
        if self._flow.supports_serialize:
            self._tester.serialize()

    def runner(self) -> Runner:
        stage = self._tester.stages[self._tester.cur]
        on_host = type(stage).run_artifact is Serialize.run_artifact
        return HostRuntime() if on_host else _StageRunner(stage)

    def _laid_out(self, sample: Sequence[Any]) -> Any:
        def like(value: Any, example: Any) -> Any:
            same_shape = hasattr(value, "shape") and value.shape == example.shape
            return example.new_empty_strided(example.shape, example.stride()).copy_(value) if same_shape else value

        leaves, structure = pytree.tree_flatten(sample)
        return pytree.tree_unflatten([like(*pair) for pair in zip(leaves, self._examples, strict=True)], structure)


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
            trial.result.evidence = "none"
            raise Stop("lowered", "ExecuTorch's Arm test runner is not built") from error
        if self.evidence == "reference":
            trial.result.eager_ops = list(trial.result.cpu_ops)
        return [pytree.tree_leaves(values) for values in outputs]
