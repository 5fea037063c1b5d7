"""The stages for a .pte that someone else built. Only its reference model is exported, for the oracle."""

import dataclasses
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from etsuite.flow.products import Exported, Lowering, Serialized
from etsuite.flow.steps import arguments_of
from etsuite.flow.trial import Stop, Trial
from etsuite.oracle.judge import Oracle
from etsuite.oracle.nodes import BOOKKEEPING
from etsuite.pipeline import reporting, stages
from etsuite.pipeline.job import StageList
from etsuite.steps.running import DATA_FILE

_ASSUMED_BITS = 8
_NO_QUANTIZED_GRAPH = (
    "Whether the backend agrees with the quantized graph could not be asked, since that graph is not at hand. Only "
    "the loss against the float model was judged. To ask it, let the reference return the converted module."
)
_MISSING_DATA = re.compile(r"named_data_map|named data|external (data|tensor|constant)", re.IGNORECASE)


def shipped_stages(pte: Path, data: Path | None) -> StageList:
    own = ("load", partial(_load, pte, data)), ("run", partial(_run, pte, data)), ("compare", _compare)
    return (("build", None), ("reference", None), *own)


def _refuse(message: str) -> Stop:
    return Stop("invalid", message, at_fault="case")


def _load(path: Path, data: Path | None, trial: Trial) -> None:
    from executorch.exir._serialize._program import deserialize_pte_binary

    pte = path.read_bytes()
    try:
        parsed = deserialize_pte_binary(pte)
    except Exception as error:
        raise _refuse(f"{path.name} is cut short or damaged: its program cannot be read") from error
    plans = {plan.name: plan for plan in parsed.program.execution_plan}
    wanted = list(dict.fromkeys(trial.subject.methods or ["forward"]))
    if absent := [name for name in wanted if name not in plans]:
        raise _refuse(f"{path.name} has no method {absent[0]}, only {', '.join(plans)}. Name those in a Subject.")
    trial.serialized = Serialized(pte)
    _describe(trial, [plans[name] for name in wanted])
    if others := [name for name in plans if name not in wanted]:
        trial.result.unchecked.append(f"These methods of the program were not called: {', '.join(others)}.")
    if _keys_needed(trial, parsed, [plans[name] for name in wanted]) - (_keys_in(data) if data else set()):
        raise _lacks_data(path, data)
    if data:
        shutil.copyfile(data, trial.workdir / DATA_FILE)
    for method, sample in zip(
        trial.subject.methods or ["forward"] * len(trial.subject.samples), trial.subject.samples, strict=True
    ):
        _require_fit(path, plans[method], torch.utils._pytree.tree_leaves(sample))

    trial.exported = Exported(trial.float_program)
    stages.after_export(trial)  # which evaluates a reference that came quantized


def _describe(trial: Trial, plans: list[Any]) -> None:
    """A .pte does not say what is inside its delegates, so the lowering holds only their names."""
    delegates = [SimpleNamespace(backend_id=delegate.id) for plan in plans for delegate in plan.delegates]
    calls = [
        plan.operators[step.instr_args.op_index]
        for plan in plans
        for chain in plan.chains
        for step in chain.instructions
        if hasattr(step.instr_args, "op_index")
    ]
    names = (f"{op.name.replace('::', '.')}.{op.overload or 'default'}" for op in calls)
    trial.lowering = Lowering(None)
    vars(trial.lowering).update(graph=trial.reference.replay, delegates=delegates, delegated=[], on_cpu=[])
    trial.acted = bool(delegates) or not trial.flow.is_delegated
    result = trial.result
    result.delegates, result.backends = len(delegates), sorted({delegate.backend_id for delegate in delegates})
    result.cpu_ops = dict(sorted(Counter(name for name in names if not name.startswith(BOOKKEEPING)).items()))
    reporting.report_program(trial)


def _keys_needed(trial: Trial, parsed: Any, plans: list[Any]) -> set[str]:
    """The names of the weights that the methods ask for, and that the .pte does not hold."""
    notes = [getattr(value.val, "extra_tensor_info", None) for plan in plans for value in plan.values]
    keys = {note.fully_qualified_name for note in notes if note and getattr(note.location, "name", "") == "EXTERNAL"}
    if keys_of := trial.flow.data_keys:
        held = parsed.program.backend_delegate_data
        keys |= {key for plan in plans for used in plan.delegates for key in keys_of(held[used.processed.index].data)}
    return keys - set(parsed.named_data.pte_data if parsed.named_data else ())


def _keys_in(data: Path) -> set[str]:
    from executorch.exir._serialize._cord import Cord
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    try:
        return set(FlatTensorSerializer().deserialize(Cord(data.read_bytes())).named_data)
    except Exception as error:
        raise _refuse(f"{data.name} is damaged: its table of weights cannot be read") from error


def _lacks_data(path: Path, data: Path | None) -> Stop:
    if data:
        return _refuse(f"{data.name} lacks weights that {path.name} needs. To fix: give the right file with --data")
    return _refuse(f"{path.name} keeps its weights in a .ptd file, and there is none. To fix: give it with --data")


def _require_fit(path: Path, plan: Any, given: list[Any]) -> None:
    from executorch.exir.tensor import get_scalar_type

    if len(plan.inputs) != len(given):
        raise _refuse(
            f"{plan.name} of {path.name} takes {len(plan.inputs)} inputs, and the reference gives {len(given)}"
        )
    for at, (index, value) in enumerate(zip(plan.inputs, given, strict=True)):
        if not hasattr(declared := plan.values[index].val, "sizes"):
            continue
        dtype, sizes, dynamic = (
            get_scalar_type(declared.scalar_type),
            list(declared.sizes),
            bool(declared.shape_dynamism),
        )
        shape = list(getattr(value, "shape", ()))
        fits = len(shape) == len(sizes) and all(
            a == b or (dynamic and a < b) for a, b in zip(shape, sizes, strict=True)
        )
        if not fits or getattr(value, "dtype", None) != dtype:
            gives = f"{value.dtype} {shape}" if isinstance(value, torch.Tensor) else repr(value)
            takes = f"{dtype} {'up to ' if dynamic else ''}{sizes}"
            raise _refuse(f"input {at} of {path.name} is {takes}, and the reference gives {gives}")


def _run(path: Path, data: Path | None, trial: Trial) -> None:
    runner = stages.runner_for(trial)
    if (step := getattr(runner, "step", None)) and "pte" not in arguments_of("run", step):
        raise Stop("lowered", "the flow's runner needs the lowered graph, which a .pte does not hold")
    try:
        stages.run(trial)
    except RuntimeError as error:
        if not _MISSING_DATA.search(trial.read_log()):
            raise
        raise _lacks_data(path, data) from error


def _compare(trial: Trial) -> None:
    is_quantized = trial.flow.quantize or any(name.startswith("quantized_decomposed.") for name in trial.result.cpu_ops)
    if trial.traits.came_quantized or not is_quantized:
        return stages.compare(trial)
    trial.result.unchecked.append(_NO_QUANTIZED_GRAPH)
    stages.compare_with(trial, _LossOracle(trial.reference, trial.flow.precision, None, trial.flow.output_dtypes))


class _LossOracle(Oracle):
    """Asks only whether an output is still the float model's. If not, it cannot tell whose fault that is."""

    def _judge_output(self, got: list[torch.Tensor], samples: list[int], at: int) -> list[Any]:
        findings = self._judge_loss(got, [self._model(n, at) for n in samples], samples, at, _ASSUMED_BITS)
        return [
            dataclasses.replace(
                f, verdict="mismatch", message=f.message.replace("quantized graph", "result"), in_quantized_graph=False
            )
            for f in findings
            if f.verdict != "pass"
        ]
