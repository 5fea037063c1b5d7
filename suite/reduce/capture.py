"""Turns an exported program into a sketch. Runs in the worker."""

import builtins
import keyword
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import fresh, with_same_strides
from etsuite.flow.trial import Stop, Trial
from etsuite.sketch.graph import Branch, Constant, Named, Ref, Sketch, Step, Values

_RESERVED = {*keyword.kwlist, *dir(builtins), *dir(torch.nn.Module()), "self", "aten", "torch", "operator", "math"}
_RESERVED |= {"inf", "nan"}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def save_sketch(path: Path, trial: Trial) -> None:
    """A stage. It goes before the flow's own, so that the sketch outlives a crash."""
    if trial.subject.methods:
        raise Stop("unsupported", "reduce cannot shrink a program of several methods. Give it one method as a module.")
    program, reader = trial.float_program, _Reader()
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

    calibration = named(trial.subject.calibration) if trial.flow.quantize else []
    path.write_bytes(pickle.dumps(Sketch(steps, outputs, constants, named(trial.subject.samples), calibration)))


def save_samples(path: Path, trial: Trial) -> None:
    """A stage that follows those in which a flow may change the inputs."""
    path.write_bytes(pickle.dumps((trial.subject.samples, trial.subject.calibration)))


def _kind(spec: InputSpec, value: torch.Tensor) -> Any:
    """How the model holds a constant, which a backend's passes may tell apart."""
    if spec.kind == InputKind.PARAMETER:
        return "parameter" if value.requires_grad else "frozen"
    if spec.kind == InputKind.BUFFER:
        return "buffer" if spec.persistent else "unsaved"
    return "attribute"


class _Reader:
    def __init__(self) -> None:
        self._meaning: dict[fx.Node, Any] = {}
        self._taken = set(_RESERVED)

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
                steps.append(Step(self.name(node, node.name), _expression(node.target), args, kwargs, _origin(node)))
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


def _origin(node: fx.Node) -> str:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    library = Path(torch.__file__).parent
    stack = node.meta.get("stack_trace") or ""
    frames = [(Path(file), line) for file, line in _FRAME.findall(stack)]
    own = [f"{file.name}:{line}" for file, line in frames if file.suffix == ".py" and not file.is_relative_to(library)]
    return ", ".join([*(f"module {path}" for path in modules[-1:]), *own[-1:]])
