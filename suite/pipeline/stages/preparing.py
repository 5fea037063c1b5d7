"""The stages that no backend has a part in: `build` and `reference`."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from etsuite.cases.case import CAME_QUANTIZED, Inputs, Subject
from etsuite.evaluator import nodes
from etsuite.evaluator.replay import with_same_strides
from etsuite.flow.definition import Trial
from etsuite.flow.products import Exported, MethodCall, Traits
from etsuite.flow.progress import Stop
from etsuite.operator_facts import short_op
from etsuite.oracle import qdq
from etsuite.oracle.judge import compare_structure
from etsuite.oracle.reference import Reference
from etsuite.pipeline import calls, faithfulness, operators, reporting, samples, sizes
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.root_cause import root_cause
from etsuite.steps.lowering import export_program

_STATEFUL_CALLS = 3
# The most that a small case has of each. The slowest built-in flows take about a fifth of their limit for that.
_SMALL_CALLS, _SMALL_WEIGHTS, _SMALL_WORK = 100, 10_000_000, 2_000_000_000


def build(trial: Trial) -> None:
    subject = trial.case.build()
    if not isinstance(subject, Subject) or not isinstance(subject.module, torch.nn.Module) or not subject.samples:
        raise TypeError("a case must build a Subject with a torch.nn.Module and at least one sample")
    calls.check_methods(subject)
    _to_eval_mode(subject.module)
    given = [tuple(with_same_strides(sample)) for sample in (*subject.samples, *subject.calibration)]
    if any(isinstance(leaf, str) for leaf in pytree.tree_leaves(given[0])):
        trial.result.unchecked.append("The runtime takes no string, so the program gets None in the place of each.")
    if not isinstance(subject.float_model, torch.nn.Module | None):
        raise TypeError(f"float_model= takes a torch.nn.Module, not a {type(subject.float_model).__name__}")
    inputs, split = samples.bind_strings(subject.module, given), len(subject.samples)
    trial.subject = dataclasses.replace(subject, samples=inputs[:split], calibration=inputs[split:])


def _to_eval_mode(module: torch.nn.Module) -> None:
    with contextlib.suppress(NotImplementedError):  # an exported module refuses, and has no training mode
        module.eval()


def after_build(trial: Trial) -> None:
    if trial.flow.adapt_inputs:
        try:
            trial.subject = trial.flow.adapt_inputs(trial.subject)
        except Stop:
            raise
        except Exception as error:  # anything else that fails at this stage is the case's fault
            raise Stop("error", root_cause(error), at_fault="backend") from error


def require_methods(trial: Trial) -> None:
    if trial.subject.methods and not trial.flow.takes_methods:
        raise Stop("unsupported", "the flow has its own way to lower or run, and that is for one method")


def export_module(
    trial: Trial, module: torch.nn.Module, strict: bool = False, method: Subject | None = None
) -> ExportedProgram:
    """Export a module that stands for one of the case's methods, such as its quantized form."""
    method = method or trial.subject
    writes = bool(trial.mutated_buffers or trial.traits.written_inputs)
    strict = strict or (method.strict and module is method.module)
    with samples.restoring_buffers(module, trial.mutated_buffers):
        return export_program(module, with_same_strides(method.samples[0]), method.dynamic_shapes, strict, writes)


def export_model(trial: Trial, strict: bool = False, modules: Mapping[str, torch.nn.Module] | None = None) -> Exported:
    """Export each of the case's methods, or the module that `modules` has in its place."""
    programs = {}
    for name, method in calls.methods_of(trial.subject).items():
        module = modules[name] if modules else method.module
        programs[name] = export_module(trial, module, strict, method)
    return Exported.of(programs, trial.traits)


def reference(trial: Trial) -> None:
    whole = calls.as_one_call(trial.subject)
    attributes = faithfulness.python_state(whole.module)
    with samples.restoring_buffers(whole.module) as mutated:
        native, written = samples.run_and_find_writes(whole.module, whole.samples)
    is_stateful = bool(mutated) or faithfulness.python_state(whole.module) != attributes
    if written and trial.subject.methods:
        raise Stop("unsupported", "etsuite cannot judge a program of several methods that writes to its inputs")

    called = tuple(map(MethodCall, trial.subject.methods or [calls.FORWARD]))
    trial.traits = dataclasses.replace(
        trial.traits, mutated_buffers=tuple(mutated), written_inputs=written, calls=called
    )
    trial.float_export = export_model(trial)
    trial.traits = dataclasses.replace(trial.traits, calls=counted_calls(trial.float_export.methods, trial.traits))

    _add_samples(trial, is_stateful)
    whole = calls.as_one_call(trial.subject)
    if written or len(whole.samples) != len(native):
        with samples.restoring_buffers(whole.module):
            native = samples.run_eager(whole.module, whole.samples, written)
    flat_samples = [pytree.tree_leaves(sample) for sample in whole.samples]
    trial.reference = Reference(trial.float_program, flat_samples, native, written)
    require_the_model(trial, trial.reference)

    with own_code():
        trial.traits = _traits(trial)
        reporting.report_traits(trial)
    trial.float_outputs = _float_outputs(trial)
    for limit in trial.flow.limits:
        if limit.applies(trial):
            raise Stop("unsupported", limit.reason)


def _float_outputs(trial: Trial) -> list[list[Any]] | None:
    """Return what the float model gives for each sample, or None for a model that came quantized without one."""
    subject, native = trial.subject, trial.reference.native
    if subject.float_model is None:
        return None if trial.traits.came_quantized else native
    if not trial.traits.came_quantized:
        raise Stop("invalid", "float_model= is for a module that comes quantized, and this one has no dequantize node")
    _to_eval_mode(subject.float_model)
    whole = calls.as_one_call(dataclasses.replace(subject, module=subject.float_model))
    with samples.restoring_buffers(whole.module):
        outputs = samples.run_eager(whole.module, whole.samples, trial.traits.written_inputs)
    for row, own in zip(outputs, native, strict=True):
        finding = compare_structure(row, own)
        if not finding.passes:
            raise Stop("invalid", f"the float model does not fit the quantized one: {finding.message}")
    return outputs


def counted_calls(programs: Mapping[str, ExportedProgram], traits: Traits) -> tuple[MethodCall, ...]:
    """Return the calls, each with the number of inputs and outputs that its program has."""
    found = []
    for name in traits.called:
        signature = programs[name].graph_signature
        inputs = [spec for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
        outputs = [spec for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
        found.append(MethodCall(name, len(inputs), len(outputs)))
    return tuple(found)


def _add_samples(trial: Trial, is_stateful: bool) -> None:
    """Add the calls that show other sizes and carried state. A case that lists its own calls gets none."""
    subject = trial.subject
    if subject.methods:
        if subject.dynamic_shapes:
            trial.result.unchecked.append(
                "The dynamic sizes of the methods ran only as the case's own calls have them."
            )
        return
    inputs = list(subject.samples)
    if subject.dynamic_shapes is not None:
        inputs += _other_sizes(trial, trial.float_program)
    if is_stateful and len(inputs) == 1:
        inputs *= _STATEFUL_CALLS
    trial.subject = dataclasses.replace(subject, samples=inputs)


def require_the_model(trial: Trial, exported: Reference) -> None:
    """End the case as `invalid` if the exported graph does not give what the model gives."""
    with own_code():
        difference = faithfulness.export_difference(exported)
    if difference:
        whole = calls.as_one_call(trial.subject)
        reason = faithfulness.likely_reason(whole.module, whole.samples)
        raise Stop("invalid", f"the exported graph is not the model: {difference}. {reason}")


def _other_sizes(trial: Trial, program: ExportedProgram) -> list[Inputs]:
    subject = trial.subject

    def model_takes(sample: Inputs) -> bool:
        with contextlib.suppress(Exception), samples.restoring_buffers(subject.module):
            samples.run_eager(subject.module, [sample])
            return True
        return False

    with own_code():
        found = sizes.Sizes(program)
        declared = sizes.declared_dynamic(subject.module, subject.samples[0], subject.dynamic_shapes)
        fixed = found.fixed(declared)
        if fixed and len(fixed) == len(declared):
            raise Stop("invalid", f"export fixed {', '.join(fixed)}, so the program takes no other size")
        added = found.missing(subject.samples, model_takes)
    trial.result.unchecked += [*(f"Export fixed {size}, so no other size was run." for size in fixed), *found.notes]
    return added


def _traits(trial: Trial) -> Traits:
    graph = list(nodes.nodes_of(trial.float_program.graph, trial.float_program.graph_module))
    exported, about = nodes.count(graph), trial.traits.about
    if not about and "model" not in trial.case.tags:
        about = tuple(sorted(set(map(short_op, exported))))
    came_quantized = any(map(qdq.is_dequantize, graph))
    tags = {*trial.case.tags, *_observed_tags(trial)}
    if came_quantized:
        tags.add(CAME_QUANTIZED)
    core = operators.core_run(trial.reference)
    return dataclasses.replace(
        trial.traits,
        size=_size(trial, core),
        came_quantized=came_quantized,
        about=about,
        ops=tuple(sorted({*exported, *core.ops})),
        tags=frozenset(tags),
    )


def _size(trial: Trial, core: operators.CoreRun) -> int:
    """Return how many small cases the model comes to: by its operators, its weights, and the work of all its inputs."""

    def elements(tree: Any) -> int:
        return sum(leaf.numel() for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))

    inputs = trial.reference.samples
    runs = elements([inputs, trial.subject.calibration]) / max(elements(inputs[0]), 1)
    weights = elements(trial.reference.replay.state)
    return max(1, math.ceil(core.calls / _SMALL_CALLS + weights / _SMALL_WEIGHTS + runs * core.work / _SMALL_WORK))


def _observed_tags(trial: Trial) -> set[str]:
    """The axes that can be read off any case, declared or not."""
    subject = trial.subject
    tensors = [value for value in trial.reference.samples[0] if isinstance(value, torch.Tensor)]
    tags = {str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point()} - {"float32"}
    facts = {
        "channels_last": any(not t.is_contiguous() and samples.is_dense(t) for t in tensors),
        "strided": not all(map(samples.is_dense, tensors)),
        "empty": any(t.numel() == 0 for t in tensors),
        "dynamic": bool(subject.dynamic_shapes) if subject.methods else not sizes.one_size(subject.samples),
        "methods": bool(subject.methods),
        "state": bool(trial.mutated_buffers),
    }
    return tags | {tag for tag, holds in facts.items() if holds}
