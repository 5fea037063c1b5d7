"""Which operators a case has, and which of them the backend took."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from etsuite.evaluator.nodes import BOOKKEEPING, computing, count, delegates_of, nodes_of
from etsuite.evaluator.replay import op_name
from etsuite.oracle.reference import Reference
from etsuite.reports.results.record import short_op

__all__ = ["computing", "core_ops", "count", "credited", "delegates_of", "in_float", "nodes_of"]


@functools.cache
def _core_decompositions() -> dict[Any, Any]:
    return dict(torch.export.default_decompositions().decomp_table)


class _CoreRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A decomposition may itself call a composite, such as `to`, which is no core operator either.
        composite = (
            func.decompose if isinstance(func, torch._ops.OpOverload) and torch.Tag.core not in func.tags else None
        )
        if decompose := _core_decompositions().get(func, composite):
            with self:
                if (result := decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        self.seen.add(str(func))
        return func(*args, **(kwargs or {}))


def core_ops(reference: Reference) -> set[str]:
    """The operators after core decomposition. Decomposing a real run is some 30 times quicker than tracing one."""
    recorder = _CoreRecorder()

    class Recording(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            with recorder, enable_python_dispatcher():
                return target(*args, **kwargs)

    with contextlib.suppress(Exception):  # a faulty decomposition is for the lower stage to report
        reference.replay.run(reference.samples[:1], Recording)
    return {name for name in recorder.seen if name.startswith("aten.") and not name.startswith(BOOKKEEPING)}


def _origins(node: fx.Node) -> set[str]:
    """Short names of the node's operator, and of those that it was decomposed from."""
    names, sources = {short_op(op_name(node))}, list(node.meta.get("from_node") or ())
    while sources:
        source = sources.pop()
        sources += source.from_node
        if source.target.startswith("aten."):
            names.add(short_op(source.target))
    return names | {name.removesuffix("_copy") for name in names}


def credited(about: Iterable[str], taken: list[fx.Node], left: list[fx.Node]) -> list[str]:
    """The operators of which the backend took everything. One that was optimized away counts if nothing is left."""
    if not taken:
        return []
    left = [node for node in left if not op_name(node).startswith("dim_order_ops.") or node.meta.get("from_node")]
    took, remains = (set().union(*map(_origins, nodes)) for nodes in (taken, left))
    return [op for op in about if not left or (op in took and op not in remains)]


def in_float(credited: Iterable[str], taken: list[fx.Node], unquantized: list[fx.Node]) -> list[str]:
    """Those of the credited operators that stayed in float. `unquantized` holds nodes of the quantized graph."""
    names = {short_op(op_name(node)) for node in unquantized}
    # The lowered graph knows what `convolution` was called before: `conv2d`.
    origins = [_origins(node) for node in taken]
    return [op for op in credited if op in names or any(op in own and own & names for own in origins)]
