"""The stages `lower` and `serialize`."""

import dataclasses
import re
from typing import Any

from executorch.exir import EdgeCompileConfig
from executorch.exir.error import InternalError
from executorch.runtime import Runtime

from etsuite.evaluator import nodes
from etsuite.flow.definition import Trial
from etsuite.flow.products import Lowering, Serialized
from etsuite.flow.progress import Stop
from etsuite.pipeline import kernels, memory_plan, reporting
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.stages.preparing import export_model
from etsuite.pipeline.stages.running import runner_for
from etsuite.reports.results.record import AtFault


def lower(trial: Trial) -> None:
    _lower(trial)


def lower_with(trial: Trial, partitioner: Any) -> None:
    """Lower as the flow does, but with this partitioner, or with this list of them."""
    _lower(trial, partitioner=partitioner)


def _lower(trial: Trial, **given: Any) -> None:
    flow = trial.flow
    if trial.subject.checks_ir and not flow.compile_config:
        given["compile_config"] = EdgeCompileConfig()
    try:
        edge = flow.call_step("lower", program=trial.to_lower, workdir=trial.workdir, **given)
    finally:
        if flow.measure:  # also of a model that turns out too large
            trial.result.metrics.update(flow.measure(trial.workdir))
    split = flow.split(trial.to_lower, edge) if flow.split else None
    trial.lowering = Lowering(edge, split, trial.traits)


def after_lower(trial: Trial) -> None:
    lowering = dataclasses.replace(trial.require_lowering(), traits=trial.traits)
    trial.lowering = lowering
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
    added = kernels.put_in(absent, trial.traits.ops, lambda: export_model(trial).methods)
    if not added:
        return Stop("unsupported", f"no kernel for {', '.join(absent)}")
    by_quantizer = trial.quantized_reference and not kernels.not_among(added, trial.quantized_reference.ops)
    who: AtFault = "quantizer" if by_quantizer else "backend"
    return Stop("error", f"the {who} put in {', '.join(added)}, for which there is no kernel", at_fault=who)
