"""A declared case as one call of an ATen overload. The overload's schema then says what else could be passed."""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from etsuite.cases.calls import Call
from etsuite.cases.case import Case
from etsuite.cases.operands import TensorSpec, constant, live_values, weight
from etsuite.cases.values import weights

_MOST_ELEMENTS = 4096  # in an operand. A larger case is about its size, and slow to vary


def overload_named(name: str) -> Any:
    """Return an ATen overload by a name such as `var.dim`. A case is pickled, and an overload cannot be."""
    return operator.attrgetter(name)(torch.ops.aten)


def invoke(name: str, /, **arguments: Any) -> Any:
    """Call an overload with the arguments that its schema names, as an exported graph would."""
    overload = overload_named(name)
    positional = [arguments.pop(each.name) for each in overload._schema.arguments if not each.kwarg_only]
    return overload(*positional, **arguments)


def invoke_in_place(name: str, /, **arguments: Any) -> Any:
    """Call the overload that writes into its first argument, which is a copy."""
    first = next(iter(arguments))
    return invoke(name.replace(".", "_."), **{**arguments, first: arguments[first].clone()})


def name_of(call: Call) -> str:
    """Return the overload of a call that `as_aten_call` gave. It is empty for any other call."""
    is_aten_call = isinstance(call.function, partial) and call.function.func is invoke
    return call.function.args[0] if is_aten_call else ""  # type: ignore[attr-defined]


def with_overload(call: Call, name: str, arguments: dict[str, Any]) -> Call:
    return replace(call, function=partial(invoke, name), args=(), kwargs=arguments)


def declared_call(case: Case) -> Call | None:
    """Return the call of a case that `@cases` declared, if it is small enough to vary."""
    source = getattr(case.build, "__self__", None)
    if not isinstance(source, Call) or not source.tensors or max(map(_elements, source.tensors)) > _MOST_ELEMENTS:
        return None
    return source


def as_aten_call(case: Case) -> Call | None:
    """Return a case that `@cases` declared as a call of one overload. It is None if the case does anything more."""
    source = declared_call(case)
    if source is None:
        return None
    try:
        with _aside():
            module, sample = source.make_module(), source.draw()
            with torch.inference_mode(), _Recorder() as recorder:  # in that mode, no operator is decomposed first
                module(*sample)
    except Exception:  # running the case will report it
        return None
    if len(recorder.calls) != 1 or recorder.calls[0][0].namespace != "aten":
        return None

    overload, args, kwargs = recorder.calls[0]
    specs: dict[int, Any] = {id(value): spec for value, spec in zip(sample, source.inputs, strict=True)}
    for name, value in (*module.named_parameters(), *module.named_buffers()):
        specs[id(value)] = _stored_spec(source, name, value)
    schema = overload._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    arguments = {each.name: given.get(each.name, each.default_value) for each in schema.arguments}
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if schema.is_mutable or not all(id(tensor) in specs for tensor in tensors):
        return None
    arguments = pytree.tree_map_only(torch.Tensor, lambda tensor: specs[id(tensor)], arguments)
    return with_overload(source, f"{overload._opname}.{overload._overloadname}", arguments)


def _elements(spec: TensorSpec) -> int:
    return math.prod(size for size in spec.shape if isinstance(size, int))


def _stored_spec(source: Call, name: str, value: torch.Tensor) -> Any:
    """Return the operand for a module's parameter or buffer. One that lies inside a layer gets a new one."""
    owner, _, own_name = name.rpartition(".")
    if not owner:
        return source.operands[int(own_name.lstrip("abcdefghijklmnopqrstuvwxyz"))]
    make: Callable[..., TensorSpec] = weight if isinstance(value, torch.nn.Parameter) else constant
    return make(*value.shape, dtype=value.dtype, values=live_values(own_name, value) or weights)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """Around a try of a call. It prints no warning, leaves the random numbers alone, and compiles no convolution.

    It also keeps to one thread. On a busy machine, threads that wait for each other take a hundred times as long.
    New tensors start as NaN, so a kernel that leaves its output unwritten gives the same answer in every process.
    """
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        contextlib.ExitStack() as afterwards,
    ):
        afterwards.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        afterwards.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("warn")
        torch.default_generator.manual_seed(0)
        yield


@lru_cache(maxsize=64)  # every context asks it of the same call
def live_output(call: Call) -> torch.Tensor | None:
    """Return a call's first output, if eager takes the call and gives finite values that are not all zero."""
    try:
        with _aside(), torch.no_grad():
            module = call.make_module()
            turns = range(3 if "dynamic" in call.tags else 1)
            samples = [call.draw(turn) for turn in turns]
            generator = torch.get_rng_state()
            outputs = [pytree.tree_leaves(module(*sample))[0] for sample in samples]
            if not torch.equal(generator, torch.get_rng_state()):  # as with dropout: there is no right answer
                return None
    except Exception:  # most choices fit only some calls, and eager is the judge of that
        return None
    is_live = all(torch.is_tensor(value) and value.isfinite().all() and value.any() for value in outputs)
    return outputs[0] if is_live else None
