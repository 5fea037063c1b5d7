"""Which operators a case has, and which of them the backend took."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from etsuite.evaluator.core import Evaluator
from etsuite.evaluator.nodes import op_name
from etsuite.operator_facts import BOOKKEEPING, short_op
from etsuite.oracle.reference import Reference

_WORK_PER_ELEMENT = 20  # of an operator that is no matrix product or convolution


@functools.cache
def _core_decompositions() -> dict[Any, Any]:
    return dict(torch.export.default_decompositions().decomp_table)


def _decomposition_of(function: Any) -> Any:
    """Return what decomposes an operator towards core ATen, or None."""
    if function in _core_decompositions():
        return _core_decompositions()[function]
    # A decomposition may itself call a composite, such as `to`, which is no core operator either.
    if isinstance(function, torch._ops.OpOverload) and torch.Tag.core not in function.tags:
        return function.decompose
    return None


class _CoreRecorder(TorchDispatchMode):
    """Decomposes the operators that are called, and notes those that are left."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: Counter[str] = Counter()
        self.work = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        decompose = _decomposition_of(func)
        if decompose:
            with self:
                result = decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        self.seen[str(func)] += 1
        result = func(*args, **kwargs)
        count_flops = flop_registry.get(getattr(func, "overloadpacket", None))
        if count_flops:
            self.work += count_flops(*args, **kwargs, out_val=result)
        elif isinstance(result, torch.Tensor):
            self.work += _WORK_PER_ELEMENT * result.numel()
        return result


class CoreRun(NamedTuple):
    """What one call of a model does, after core decomposition."""

    ops: set[str]
    calls: int  # of those operators
    work: int  # roughly, its float operations


def core_run(reference: Reference) -> CoreRun:
    """Return what the first sample runs.

    Decomposing a real run is some 30 times quicker than tracing one.
    """
    recorders: dict[str, _CoreRecorder] = {}  # by the text of a call. A model's blocks repeat, and are decomposed once
    calls: Counter[str] = Counter()

    def record(node: fx.Node, function: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(node.target, torch._ops.HigherOrderOperator):  # the operators inside it come here by themselves
            return function(*args, **kwargs)
        text = repr((function, pytree.tree_map_only(torch.Tensor, _form, (args, kwargs))))
        calls[text] += 1
        if text in recorders:
            return function(*args, **kwargs)
        with recorders.setdefault(text, _CoreRecorder()), enable_python_dispatcher():
            return function(*args, **kwargs)

    with contextlib.suppress(Exception):  # a faulty decomposition is for the lower stage to report
        reference.replay.run(reference.samples[:1], Evaluator(call=record))
    seen: Counter[str] = Counter()
    for text, recorder in recorders.items():
        seen.update({name: number * calls[text] for name, number in recorder.seen.items()})
    ops = {name for name in seen if name.startswith("aten.") and not name.startswith(BOOKKEEPING)}
    work = sum(recorder.work * calls[text] for text, recorder in recorders.items())
    return CoreRun(ops, sum(seen[name] for name in ops), work)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()


def _origins(node: fx.Node) -> set[str]:
    """Return the short names of the node's operator, and of those that it was decomposed from."""
    names = {short_op(op_name(node))}
    sources = list(node.meta.get("from_node") or ())
    while sources:
        source = sources.pop()
        sources += source.from_node
        if source.target.startswith("aten."):
            names.add(short_op(source.target))
    return names | {name.removesuffix("_copy") for name in names}


def credited(about: Iterable[str], taken: list[fx.Node], left: list[fx.Node]) -> list[str]:
    """Return the operators of which the backend took everything.

    One that was optimized away counts if nothing is left.
    """
    if not taken:
        return []
    left = [node for node in left if not op_name(node).startswith("dim_order_ops.") or node.meta.get("from_node")]
    if not left:
        return list(about)
    took = set().union(*map(_origins, taken))
    remains = set().union(*map(_origins, left))
    return [op for op in about if op in took and op not in remains]


def partly_taken(uncredited: Iterable[str], taken: list[fx.Node]) -> list[str]:
    """Return the operators of which the backend took some calls, or some of what they decompose into."""
    took = set().union(*map(_origins, taken))
    return [op for op in uncredited if op in took]


def in_float(credited: Iterable[str], taken: list[fx.Node], unquantized: list[fx.Node]) -> list[str]:
    """Return the credited operators that stayed in float. `unquantized` holds nodes of the quantized graph."""
    names = {short_op(op_name(node)) for node in unquantized}
    # The lowered graph knows what `convolution` was called before: `conv2d`.
    origins = [_origins(node) for node in taken]
    return [op for op in credited if op in names or any(op in own and own & names for own in origins)]
