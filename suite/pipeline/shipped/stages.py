"""The stages for a .pte that someone else built. Only its reference model is exported, for the oracle."""

import contextlib
import copy
import dataclasses
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from etsuite.evaluator.nodes import BOOKKEEPING
from etsuite.flow.definition import Trial
from etsuite.flow.products import Lowering, Serialized, Split
from etsuite.flow.progress import Stop
from etsuite.flow.runners import NEEDS_LOWERED_GRAPH
from etsuite.flow.steps import arguments_of
from etsuite.oracle.loss_only import LossOracle
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.pipeline import calls, reporting, stages
from etsuite.pipeline.execute import stage_of
from etsuite.pipeline.job import StageList
from etsuite.pipeline.shipped import files, kind
from etsuite.pipeline.shipped.files import refusal
from etsuite.steps.running import DATA_FILE

_NO_QUANTIZED_GRAPH = (
    "Whether the backend agrees with the quantized graph could not be asked, since that graph is not at hand. Only "
    "the loss against the float model was judged, in which an error of 10 to 30% of the output can hide. To ask it, "
    "let the reference return the converted module."
)
_MISSING_DATA = re.compile(r"named_data_map|named data|external (data|tensor|constant)", re.IGNORECASE)


@dataclasses.dataclass
class _Program:
    """The file, and what loading it has found."""

    path: Path
    given_data: Path | None
    data: Path | None = None  # the .ptd that it runs with
    is_quantized: bool = False


def shipped_stages(pte: Path, data: Path | None = None) -> StageList:
    """Return the stages that judge this file. Without `data`, a .ptd that it needs is looked for beside it."""
    program = _Program(pte, data)
    own = {"load": _load, "run": _run, "compare": _compare}
    return (("build", None), ("reference", None), *((name, partial(stage, program)) for name, stage in own.items()))


def _load(program: _Program, trial: Trial) -> None:
    from executorch.exir._serialize._program import deserialize_pte_binary

    name, pte = program.path.name, program.path.read_bytes()
    try:
        parsed = deserialize_pte_binary(pte)
    except Exception as error:
        raise refusal(f"{name} is cut short or damaged: its program cannot be read") from error
    plans = _called_methods(trial, name, parsed.program)
    trial.serialized = Serialized(pte)
    _describe(trial, parsed.program, list(plans.values()))
    sample = kind.find_sample(trial, name)
    weights = _load_weights(program, trial, parsed, list(plans.values()), sample.backends)
    program.is_quantized = kind.require_same_kind(trial, name, sample, kind.activation_bits(plans.values()), weights)
    for method, subject in calls.methods_of(trial.subject).items():
        for inputs in subject.samples:
            _require_fit(name, plans[method], torch.utils._pytree.tree_leaves(inputs))

    trial.exported = trial.float_export
    stages.after_export(trial)  # which evaluates a reference that came quantized


def _called_methods(trial: Trial, name: str, program: Any) -> dict[str, Any]:
    """Return the plans of the methods that the reference calls, by name."""
    plans = {plan.name: plan for plan in program.execution_plan}
    wanted = trial.traits.called
    if absent := [method for method in wanted if method not in plans]:
        raise refusal(f"{name} has no method {absent[0]}, only {', '.join(plans)}. Name those in a Subject.")
    if others := [method for method in plans if method not in wanted]:
        trial.result.unchecked.append(f"These methods of the program were not called: {', '.join(others)}.")
    return {method: plans[method] for method in wanted}


def _describe(trial: Trial, program: Any, plans: list[Any]) -> None:
    """A .pte does not say which operators its delegates took, so the lowering holds only their bytes."""
    delegates = [
        SimpleNamespace(
            backend_id=delegate.id,
            processed_bytes=program.backend_delegate_data[delegate.processed.index].data,
            compile_specs=delegate.compile_specs,
        )
        for plan in plans
        for delegate in plan.delegates
    ]
    kernels = [plan.operators[call.op_index] for plan in plans for call in kind.kernel_calls(plan)]
    names = (f"{op.name.replace('::', '.')}.{op.overload or 'default'}" for op in kernels)
    trial.lowering = Lowering(None, Split([], [], acted=bool(delegates) or not trial.flow.is_delegated))
    vars(trial.lowering).update(graph=trial.reference.replay, delegates=delegates, delegated=[], on_cpu=[])
    result = trial.result
    result.delegates, result.backends = len(delegates), sorted({delegate.backend_id for delegate in delegates})
    result.cpu_ops = dict(sorted(Counter(name for name in names if not name.startswith(BOOKKEEPING)).items()))
    reporting.report_program(trial)


def _load_weights(program: _Program, trial: Trial, parsed: Any, plans: list[Any], own: set[str]) -> dict[str, bytes]:
    """Put the program's .ptd where runners look for it, and return all its named weights. `own` has backend ids."""
    store = parsed.named_data
    weights = {key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()} if store else {}
    notes = [getattr(value.val, "extra_tensor_info", None) for plan in plans for value in plan.values]
    needed = {note.fully_qualified_name for note in notes if note and getattr(note.location, "name", "") == "EXTERNAL"}
    may_need_more = False
    for delegate in trial.delegates:
        if trial.flow.data_keys and delegate.backend_id in own:
            needed.update(trial.flow.data_keys(delegate.processed_bytes))
        else:
            may_need_more = True
    needed -= weights.keys()

    program.data = program.given_data or files.data_beside(program.path, needed, may_need_more)
    outside = files.read_weights(program.data) if program.data else {}
    if needed - outside.keys():
        raise files.lacks_data(program.path, program.data)
    if not program.given_data and not needed and weights.keys() & outside.keys():
        program.data = None  # it is another program's, and the runtime refuses a name that is in both files
    if program.data:
        shutil.copyfile(program.data, trial.workdir / DATA_FILE)
    return {**outside, **weights}


def _require_fit(name: str, plan: Any, given: list[Any]) -> None:
    from executorch.exir.tensor import get_scalar_type

    if len(plan.inputs) != len(given):
        raise refusal(f"{plan.name} of {name} takes {len(plan.inputs)} inputs, and the reference gives {len(given)}")
    for at, (index, value) in enumerate(zip(plan.inputs, given, strict=True)):
        declared = plan.values[index].val
        if not hasattr(declared, "sizes"):
            continue
        dtype, sizes = get_scalar_type(declared.scalar_type), list(declared.sizes)
        dynamic = bool(declared.shape_dynamism)
        shape = list(getattr(value, "shape", ()))
        fits = len(shape) == len(sizes) and all(
            a == b or (dynamic and a < b) for a, b in zip(shape, sizes, strict=True)
        )
        if not fits or getattr(value, "dtype", None) != dtype:
            gives = f"{value.dtype} {shape}" if isinstance(value, torch.Tensor) else repr(value)
            takes = f"{dtype} {'up to ' if dynamic else ''}{sizes}"
            raise refusal(f"input {at} of {name} is {takes}, and the reference gives {gives}")


def _run(program: _Program, trial: Trial) -> None:
    runner = stages.runner_for(trial)
    if (step := getattr(runner, "step", None)) and "pte" not in arguments_of("run", step):
        raise Stop("lowered", NEEDS_LOWERED_GRAPH)
    try:
        stages.run(trial)
    except RuntimeError as error:
        if not _MISSING_DATA.search(trial.read_log()):
            raise
        raise files.lacks_data(program.path, program.data) from error


def _compare(program: _Program, trial: Trial) -> None:
    if trial.traits.came_quantized or not program.is_quantized:
        return stages.compare(trial)
    trial.result.unchecked.append(_NO_QUANTIZED_GRAPH)
    flow = trial.flow
    stages.compare_with(
        trial, LossOracle(trial.reference, flow.precision, _as_the_flow_quantizes(trial), flow.output_dtypes)
    )


def _as_the_flow_quantizes(trial: Trial) -> QuantizedReference | None:
    """Quantize the reference with the flow's own quantizer, which shows how much this model has to lose."""
    own = copy.copy(trial)
    own.result = copy.deepcopy(trial.result)
    own.quantized_methods = {}
    with contextlib.suppress(Exception):  # the file was quantized in another way, so it can still be right
        stage_of(own, "quantize")(own)
        stage_of(own, "export")(own)
        stages.after_export(own)
    return own.quantized_reference
