"""The stages `lower` and `serialize`."""

import re
from typing import Any

from executorch.exir.error import InternalError
from executorch.runtime import Runtime

from etsuite.evaluator import nodes
from etsuite.flow.products import Lowering, Serialized
from etsuite.flow.trial import Stop, Trial
from etsuite.pipeline import kernels, memory_plan, reporting
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.stages.methods import LoweredMethods
from etsuite.pipeline.stages.preparing import export_module
from etsuite.pipeline.stages.running import runner_for
from etsuite.reports.results.record import AtFault


def lower(trial: Trial) -> None:
    trial.lowering = Lowering(trial.flow.call_step("lower", program=trial.to_lower, workdir=trial.workdir))


def lower_with(trial: Trial, partitioner: Any) -> None:
    """Lower as the flow does, but with this partitioner, or with this list of them."""
    edge = trial.flow.call_step("lower", program=trial.to_lower, partitioner=partitioner, workdir=trial.workdir)
    trial.lowering = Lowering(edge)


def after_lower(trial: Trial) -> None:
    lowering = trial.require_lowering()
    if trial.traits.calls:
        calls = tuple(trial.subject.methods)
        lowering = trial.lowering = LoweredMethods(lowering.edge, lowering.split, calls, trial.mutated_buffers)
    with own_code():
        reporting.report_lowering(trial)
    if lowering.delegates and lowering.on_cpu and not trial.flow.portable_fallback:
        left = ", ".join(nodes.count(lowering.on_cpu))
        raise Stop("unsupported", f"the flow has no portable kernels for what is left: {left}")


def serialize(trial: Trial) -> None:
    if trial.require_lowering().keep().delegates and not trial.flow.serialize:
        return
    try:
        program = trial.flow.call_step("serialize", edge=trial.edge, workdir=trial.workdir)
    except InternalError as error:
        if absent_loop := re.search(r"Unsupported control flow operator: (\w+)", str(error)):
            raise Stop("unsupported", f"no kernel for {absent_loop[1]}") from error
        raise
    except RuntimeError as error:
        if absent := kernels.without_out_variant(error):
            raise _without_kernels(trial, absent) from error
        raise
    pte, plans = bytes(program.buffer), program.executorch_program.execution_plan
    with own_code():
        faults = (memory_plan.overwritten_result(program.exported_program(plan.name).graph_module) for plan in plans)
        trial.serialized = Serialized(pte, next(filter(None, faults), ""))

    needed = {f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators}
    absent = sorted(needed - Runtime.get().operator_registry.operator_names)
    # Another runner may have kernels of the backend's own, which the runtime here knows nothing of.
    runner = runner_for(trial)
    on_host = getattr(runner, "has_host_kernels", False) and not runner.unavailable(trial)
    if absent := [op for op in absent if on_host or op.startswith("aten::")]:
        raise _without_kernels(trial, absent)


def _without_kernels(trial: Trial, absent: list[str]) -> Stop:
    if not (added := kernels.put_in(absent, trial.traits.ops, lambda: export_module(trial, trial.subject.module))):
        return Stop("unsupported", f"no kernel for {', '.join(absent)}")
    by_quantizer = trial.quantized_reference and not kernels.not_among(added, trial.quantized_reference.ops)
    who: AtFault = "quantizer" if by_quantizer else "backend"
    return Stop("error", f"the {who} put in {', '.join(added)}, for which there is no kernel", at_fault=who)
