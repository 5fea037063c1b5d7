"""The stages that no backend has a part in: `build` and `reference`."""

import contextlib
import dataclasses

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.cases.case import Inputs, Subject
from etsuite.evaluator import nodes
from etsuite.evaluator.replay import with_same_strides
from etsuite.flow.products import Traits
from etsuite.flow.trial import Stop, Trial
from etsuite.oracle import qdq
from etsuite.oracle.reference import Reference
from etsuite.pipeline import faithfulness, operators, reporting, samples, sizes
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.root_cause import root_cause
from etsuite.reports.results.record import short_op
from etsuite.steps.lowering import export_program

_STATEFUL_CALLS = 3


def build(trial: Trial) -> None:
    subject = trial.case.build()
    if not isinstance(subject, Subject) or not isinstance(subject.module, torch.nn.Module) or not subject.samples:
        raise TypeError("a case must build a Subject with a torch.nn.Module and at least one sample")
    _check_methods(subject)
    with contextlib.suppress(NotImplementedError):  # an exported module refuses, and has no training mode
        subject.module.eval()
    given = [tuple(with_same_strides(sample)) for sample in (*subject.samples, *subject.calibration)]
    if any(isinstance(leaf, str) for leaf in pytree.tree_leaves(given[0])):
        trial.result.unchecked.append("The runtime takes no string, so the program gets None in the place of each.")
    inputs, split = samples.bind_strings(subject.module, given), len(subject.samples)
    trial.subject = dataclasses.replace(subject, samples=inputs[:split], calibration=inputs[split:])


def _check_methods(subject: Subject) -> None:
    if subject.methods and (isinstance(subject.methods, str) or len(subject.methods) != len(subject.samples)):
        raise TypeError(f"methods={subject.methods!r} must name one method for each of the samples")
    for name in subject.methods:
        if not callable(getattr(subject.module, name, None)):
            raise TypeError(f"methods names {name}, and the module has no such method")
    if subject.methods and not isinstance(subject.dynamic_shapes, dict | None):
        raise TypeError("with several methods, dynamic_shapes must be a dict from a method's name to its shapes")


def after_build(trial: Trial) -> None:
    if trial.flow.adapt_inputs:
        try:
            trial.subject = trial.flow.adapt_inputs(trial.subject)
        except Stop:
            raise
        except Exception as error:  # anything else that fails at this stage is the case's fault
            raise Stop("error", root_cause(error), at_fault="backend") from error


def export_module(trial: Trial, module: torch.nn.Module, strict: bool = False) -> ExportedProgram:
    subject, writes = trial.subject, bool(trial.mutated_buffers or trial.traits.written_inputs)
    strict = strict or (subject.strict and module is subject.module)
    with samples.restoring_buffers(module, trial.mutated_buffers):
        return export_program(module, with_same_strides(subject.samples[0]), subject.dynamic_shapes, strict, writes)


def reference(trial: Trial) -> None:
    module, inputs = trial.subject.module, list(trial.subject.samples)
    attributes = faithfulness.python_state(module)
    with samples.restoring_buffers(module) as mutated:
        native, written = samples.run_and_find_writes(module, inputs)
    stateful = bool(mutated) or faithfulness.python_state(module) != attributes
    trial.traits = dataclasses.replace(trial.traits, mutated_buffers=tuple(mutated), written_inputs=written)
    program = trial.float_program = export_module(trial, module)

    if trial.subject.dynamic_shapes is not None:
        inputs += _other_sizes(trial, program)
    if stateful and len(inputs) == 1:
        inputs *= _STATEFUL_CALLS
    if written or len(inputs) != len(native):
        with samples.restoring_buffers(module):
            native = samples.run_eager(module, inputs, written)
    trial.subject = dataclasses.replace(trial.subject, samples=inputs)
    trial.reference = Reference(program, [pytree.tree_leaves(sample) for sample in inputs], native, written)
    finish_reference(trial)


def finish_reference(trial: Trial) -> None:
    require_the_model(trial, trial.reference)
    with own_code():
        trial.traits = _traits(trial)
        reporting.report_traits(trial)
    for limit in trial.flow.limits:
        if limit.applies(trial):
            raise Stop("unsupported", limit.reason)


def require_the_model(trial: Trial, exported: Reference) -> None:
    with own_code():
        difference = faithfulness.export_difference(exported)
    if difference:
        subject = trial.subject
        reason = "" if subject.methods else faithfulness.likely_reason(subject.module, subject.samples)
        raise Stop("invalid", f"the exported graph is not the model: {difference}. {reason}".strip())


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
    return dataclasses.replace(
        trial.traits,
        came_quantized=any(map(qdq.is_dequantize, graph)),
        about=about,
        ops=tuple(sorted({*exported, *operators.core_ops(trial.reference)})),
        tags=frozenset({*trial.case.tags, *_observed_tags(trial)}),
    )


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
