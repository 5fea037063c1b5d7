"""The stages that differ for a program of several methods. Each method is exported and quantized by itself."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.cases.case import Inputs
from etsuite.evaluator import nodes
from etsuite.evaluator.replay import Replay, fresh, with_same_strides
from etsuite.evaluator.sequence import in_sequence
from etsuite.flow.products import Exported, Lowering, MethodCall
from etsuite.flow.trial import Stop, Trial
from etsuite.oracle.reference import Reference
from etsuite.pipeline import samples
from etsuite.pipeline.stages.preparing import finish_reference
from etsuite.steps.lowering import export_program

_HELD = "model"


def reference(trial: Trial) -> None:
    subject = trial.subject
    if not trial.flow.takes_methods:
        raise Stop("unsupported", "the flow has its own way to lower or run, and that is for one method")
    native, written = list[Any](), False
    calls = []
    with samples.restoring_buffers(_method(trial, subject.methods[0])) as mutated:
        for name, sample in _calls(trial):
            (outputs,), writes = samples.run_and_find_writes(_method(trial, name), [sample])
            calls.append(MethodCall(name, len(pytree.tree_leaves(sample)), len(outputs)))
            native, written = [*native, *outputs], written or bool(writes)
    if written:
        raise Stop("unsupported", "etsuite cannot judge a program of several methods that writes to its inputs")
    trial.traits = dataclasses.replace(trial.traits, mutated_buffers=tuple(mutated), calls=tuple(calls))
    names = dict.fromkeys(subject.methods)
    trial.float_methods = {name: _export(trial, name, _method(trial, name), subject.strict) for name in names}
    trial.float_program = in_sequence(trial.float_methods, subject.methods, mutated)
    trial.reference = Reference(trial.float_program, [pytree.tree_leaves(list(subject.samples))], [native])
    if subject.dynamic_shapes:
        trial.result.unchecked.append("The dynamic sizes of the methods ran only as the case's own calls have them.")
    finish_reference(trial)


def quantize(trial: Trial) -> None:
    if not trial.flow.quantize:
        return
    quantized = torch.nn.ModuleDict()
    for name, program in trial.float_methods.items():
        given = {"calibrate": partial(_calibrate, trial, name), "workdir": trial.workdir}
        quantized[_key(name)] = trial.flow.call_step("quantize", module=program.module(check_guards=False), **given)
    trial.quantized_module = quantized
    trial.result.unchecked.append(
        "The quantizer's rewrites count as quantization loss, since there are several methods."
    )


def export(trial: Trial) -> None:
    programs = trial.float_methods
    if isinstance(quantized := trial.quantized_module, torch.nn.ModuleDict):
        programs = {name: _export(trial, name, quantized[_key(name)], trial.flow.strict) for name in programs}
    elif trial.flow.strict:
        programs = {name: _export(trial, name, _method(trial, name), strict=True) for name in programs}
    trial.exported = Exported(in_sequence(programs, trial.subject.methods, trial.mutated_buffers), methods=programs)


@dataclasses.dataclass(frozen=True)
class LoweredMethods(Lowering):
    """Its graph is that of all the calls. Its delegates and operators count once, however often a method is called."""

    calls: tuple[str, ...] = ()
    state: tuple[str, ...] = ()

    @cached_property
    def graph(self) -> Replay:
        return Replay(in_sequence(self._programs, self.calls, self.state))

    @cached_property
    def delegates(self) -> list[Any]:
        return [held for program in self._programs.values() for held in nodes.delegates_of(program.graph_module)]

    @cached_property
    def on_cpu(self) -> list[torch.fx.Node]:
        return nodes.operators_of(in_sequence(self._programs, list(self._programs), self.state).graph_module)

    @property
    def _programs(self) -> dict[str, ExportedProgram]:
        return {name: self.edge.exported_program(name) for name in dict.fromkeys(self.calls)}


def _calls(trial: Trial) -> Iterator[tuple[str, Inputs]]:
    return zip(trial.subject.methods, trial.subject.samples, strict=True)


def _key(method: str) -> str:
    return f"method_{method}"  # a ModuleDict refuses the names of its own attributes, such as `forward`


def _method(trial: Trial, name: str) -> torch.nn.Module:
    """A module whose `forward` is that method, with its signature. The buffers have the same names in each."""
    method = getattr(trial.subject.module, name)
    wrapper = torch.nn.Module()
    wrapper.add_module(_HELD, trial.subject.module)
    wrapper.forward = method.forward if isinstance(method, torch.nn.Module) else method
    return wrapper.eval()


def _export(trial: Trial, name: str, module: torch.nn.Module, strict: bool = False) -> ExportedProgram:
    example = next(sample for method, sample in _calls(trial) if method == name)
    shapes = (trial.subject.dynamic_shapes or {}).get(name)
    with samples.restoring_buffers(module, trial.mutated_buffers):
        return export_program(module, with_same_strides(example), shapes, strict, bool(trial.mutated_buffers))


def _calibrate(trial: Trial, name: str, prepared: torch.nn.Module) -> None:
    """The method sees each of its calls, with the state that the float model has by then."""
    model = _method(trial, name)
    own = {key: buffer for key, buffer in prepared.named_buffers() if key in trial.mutated_buffers}
    with samples.restoring_buffers(model, trial.mutated_buffers), torch.no_grad():
        for method, sample in _calls(trial):
            if method == name:
                before = fresh({key: model.get_buffer(key) for key in own})
                _load(own, before)
                samples.run_eager(prepared, [sample])
                _load({key: model.get_buffer(key) for key in own}, before)  # the two may share their buffers
            samples.run_eager(_method(trial, method), [sample])
    _load(own, {key: model.get_buffer(key) for key in own})


def _load(buffers: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    for key, buffer in buffers.items():
        buffer.detach().copy_(values[key])
