"""Turns an exported program into a sketch. Runs in the worker."""

import builtins
import keyword
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import fresh
from etsuite.evaluator.replay import with_same_strides
from etsuite.explain.capture.source import describe_node
from etsuite.flow.definition import Trial
from etsuite.pipeline.calls import as_one_call
from etsuite.sketch.graph import Branch, Constant, Named, Ref, Sketch, Step, Values

_RESERVED = {*keyword.kwlist, *dir(builtins), *dir(torch.nn.Module()), "self", "aten", "torch", "operator", "math"}
_RESERVED |= {"inf", "nan"}
SKETCH, SAMPLES, CHECKS_IR = "reduce.sketch", "reduce.samples", "reduce.checks_ir"  # the names of the attachments


def send_sketch(trial: Trial) -> None:
    """Attach the sketch of the case. As a stage it goes before the flow's own, so that the sketch outlives a crash."""
    program = trial.float_program
    reader = _Reader(trial.traits.called)
    stored = {**program.constants, **program.state_dict}
    inputs, constants = [], {}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(reader.name(node, node.name))
        elif node.users:
            target = spec.target or ""
            constants[reader.name(node, target)] = Constant(fresh(stored[target]), _kind(spec, stored[target]))
    steps, returned = reader.steps(program.graph_module)
    kinds = [spec.kind for spec in program.graph_signature.output_specs]
    outputs = tuple(value for value, kind in zip(returned, kinds, strict=True) if kind == OutputKind.USER_OUTPUT)

    def named(samples: Sequence[Any]) -> list[Values]:
        return [dict(zip(inputs, with_same_strides(pytree.tree_leaves(sample)), strict=True)) for sample in samples]

    whole = as_one_call(trial.subject)
    calibration = named(whole.calibration) if trial.flow.quantize else []
    trial.attach(CHECKS_IR, trial.subject.checks_ir)
    trial.attach(SKETCH, Sketch(steps, outputs, constants, named(whole.samples), calibration))


def send_samples(trial: Trial) -> None:
    """Attach the inputs. As a stage it follows those in which a flow may change them."""
    trial.attach(SAMPLES, (trial.subject.samples, trial.subject.calibration))


def _kind(spec: InputSpec, value: torch.Tensor) -> Any:
    """How the model holds a constant, which a backend's passes may tell apart."""
    if spec.kind == InputKind.PARAMETER:
        return "parameter" if value.requires_grad else "frozen"
    if spec.kind == InputKind.BUFFER:
        return "buffer" if spec.persistent else "unsaved"
    return "attribute"


class _Reader:
    def __init__(self, called: Sequence[str]) -> None:
        self._meaning: dict[fx.Node, Any] = {}
        self._methods = _method_names(called)
        self._taken = {*_RESERVED, *self._methods}

    def name(self, node: fx.Node, wanted: str) -> str:
        """A name that can be a variable and a module's attribute, whatever the model called the thing."""
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).lstrip("_")
        name = stem if stem[:1].isalpha() else f"layer_{stem}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self._meaning[node] = Ref(name)
        return name

    def steps(self, module: fx.GraphModule) -> tuple[tuple[Step, ...], Any]:
        steps = []
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._meaning[node] = self._branch(node, getattr(module, node.target))
            # Export puts this check before every cast, and will do so again.
            elif node.op == "call_function" and node.target is not torch.ops.aten._assert_tensor_metadata.default:
                args, kwargs = self._plain(node.args), self._plain(node.kwargs)
                name = self.name(node, node.name)
                method = self._methods[node.meta.get("call", 0)]
                steps.append(Step(name, _expression(node.target), args, kwargs, _origin(node), method))
        return tuple(steps), self._plain(module.graph.output_node().args[0])

    def _branch(self, node: fx.Node, module: Any) -> Branch:
        if not isinstance(module, fx.GraphModule):
            raise TypeError(f"the graph holds a {type(module).__name__}")
        inputs = tuple(self.name(own, own.name) for own in module.graph.find_nodes(op="placeholder"))
        return Branch(self.name(node, node.name), inputs, *self.steps(module))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self._meaning[value]
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._plain, value))
        return Named(str(value)) if isinstance(value, torch.memory_format | torch.layout) else value


def _expression(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target) if target.namespace == "aten" else f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    module = target.__module__.lstrip("_")
    if module.partition(".")[0] not in ("operator", "math", "torch"):
        raise TypeError(f"the graph calls {target.__module__}.{target.__name__}")
    return f"{module}.{target.__name__}"


def _method_names(called: Sequence[str]) -> list[str]:
    """Return a name for each call. Each gets a method of its own, since the calls are cut down one by one."""
    names: list[str] = []
    for name in called:
        while name in names:
            name += "_again"
        names.append(name)
    return names


def _origin(node: fx.Node) -> str:
    """Return the module and the line of the model that a node came from."""
    found = describe_node(node)
    parts = []
    if found.module:
        parts.append(f"module {found.module}")
    if found.file:
        parts.append(f"{Path(found.file).name}:{found.line}")
    return ", ".join(parts)
