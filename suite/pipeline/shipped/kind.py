"""Whether a finished program is of the kind that a flow makes. Otherwise its verdict would say nothing of that flow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etsuite.cases.case import Case
from etsuite.flow.definition import DelegateFacts, TestFlow, Trial
from etsuite.pipeline.execute import execute
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.pipeline.probes import PROBES
from etsuite.pipeline.shipped.files import refusal
from etsuite.steps.delegate_models import Delegate, compile_specs_of

_CONVERTED = "let the reference return the module that convert_pt2e gave"


@dataclass(frozen=True)
class Sample:
    """What a flow made of a small model."""

    delegates: Sequence[Any]
    activation_bits: int | None

    @property
    def backends(self) -> set[str]:
        return {delegate.backend_id for delegate in self.delegates}


def find_sample(trial: Trial, name: str) -> Sample:
    """Return a program of the flow's own that has a backend of the file's. Refuse the file if there is none."""
    flow, backends = trial.flow, set(trial.result.backends)
    made: set[str] = set()
    for sample in _samples(trial):
        made |= sample.backends
        if sample.backends & backends:
            return sample
        if made and not backends:
            fix = "To fix: choose a flow that delegates nothing"
            raise refusal(f"{name} has no delegate, and {flow.name} delegates to {_listed(made)}. {fix}")
    if not backends:
        return Sample([], None)
    own = f"delegates to {_listed(made)}" if made else "delegates nothing"
    raise refusal(f"{name} is for {_listed(backends)}, and {flow.name} {own}. To fix: choose a flow of that backend")


def _samples(trial: Trial) -> Iterator[Sample]:
    """Yield the flow's programs that have delegates. The reference is lowered only if no small model gives one."""
    if not trial.flow.is_delegated:
        return
    found = False
    for case in PROBES:
        for sample in _lowered(trial.flow, case):
            found = True
            yield sample
    if not found:
        yield from _lowered(trial.flow, trial.case)


def _lowered(flow: TestFlow, case: Case) -> list[Sample]:
    samples = []

    def keep(trial: Trial) -> None:
        if trial.delegates:
            samples.append(Sample(trial.delegates, activation_bits(_plans(trial.pte))))

    execute(Job(case, flow, stages=(*DEFAULT_STAGES[:-2], ("keep", keep))))
    return samples


def _plans(pte: bytes | None) -> list[Any]:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(pte).program.execution_plan if pte else []


def activation_bits(plans: Iterable[Any]) -> int | None:
    """Return the widest integers that a program quantizes to on the CPU, or None if it quantizes nothing there."""
    from executorch.exir.tensor import get_scalar_type

    widths = []
    for plan in plans:
        for call in kernel_calls(plan):
            if "::quantize_per_" in plan.operators[call.op_index].name:
                widths.append(8 * get_scalar_type(plan.values[call.args[-1]].val.scalar_type).itemsize)
    return max(widths, default=None)


def kernel_calls(plan: Any) -> list[Any]:
    """Return the instructions of a method that call a CPU kernel."""
    steps = (step.instr_args for chain in plan.chains for step in chain.instructions)
    return [step for step in steps if hasattr(step, "op_index")]


def require_same_kind(trial: Trial, name: str, sample: Sample, bits: int | None, weights: Mapping[str, bytes]) -> bool:
    """Refuse a file for another target, or of another precision, than the sample's. Return whether it is quantized."""
    flow = trial.flow
    own = [delegate for delegate in trial.delegates if delegate.backend_id in sample.backends]
    facts, wanted = _facts(flow, own, weights), _facts(flow, sample.delegates, _weights_of(sample))
    if facts.target != wanted.target:
        raise refusal(f"{name} is for {facts.target}, and {flow.name} is for {wanted.target}")
    if bits and sample.activation_bits and bits != sample.activation_bits:
        raise refusal(f"{name} has {bits}-bit activations, and {flow.name} has {sample.activation_bits}-bit ones")
    trial.result.metrics.update(facts.metrics)

    is_quantized = facts.is_quantized or any("quantize" in operator for operator in trial.result.cpu_ops)
    came_quantized = trial.traits.came_quantized
    if flow.quantize and not is_quantized:
        if flow.read_delegates or not own:
            raise refusal(f"{name} is a float program, and {flow.name} is a quantized flow. To fix: choose a float one")
        if not came_quantized:
            raise refusal(f"{flow.name} is a quantized flow, and cannot tell whether {name} is. To fix: {_CONVERTED}")
    if is_quantized and own and not flow.quantize and not came_quantized:
        fix = f"choose a quantized flow, or {_CONVERTED}"
        raise refusal(f"{name} is quantized, and {flow.name} is a float flow. To fix: {fix}")
    return is_quantized


def _facts(flow: TestFlow, delegates: Sequence[Any], weights: Mapping[str, bytes]) -> DelegateFacts:
    if not flow.read_delegates or not delegates:
        return DelegateFacts()
    given = [Delegate(bytes(one.processed_bytes), compile_specs_of(one), weights.__getitem__) for one in delegates]
    return flow.read_delegates(given)


def _weights_of(sample: Sample) -> dict[str, bytes]:
    weights: dict[str, bytes] = {}
    for delegate in sample.delegates:
        store = getattr(delegate, "named_data_store_output", None)
        if store is None:
            continue
        for entries in [store.pte_data, *store.external_data.values()]:
            weights |= {key: store.buffers[entry.buffer_index] for key, entry in entries.items()}
    return weights


def _listed(names: set[str]) -> str:
    return " and ".join(sorted(names))
