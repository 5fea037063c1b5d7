"""Export lists every composite operator, and installs kernels on each, several times a case."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._export import utils
from torch.export import exported_program

from . import Shortcut, replace_everywhere

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _remember_listing() -> None:
    stock = utils._collect_all_valid_cia_ops
    materialize = utils._materialize_cpp_cia_ops
    python_kernels = 0
    seen: tuple[Any, ...] | None = None
    listing: set[Any] = set()
    py_impl = torch._ops.OperatorBase.py_impl

    def counting_py_impl(self: Any, key: Any) -> Any:
        nonlocal python_kernels
        python_kernels += key is _COMPOSITE or (isinstance(key, torch._C.DispatchKey) and key == _COMPOSITE)
        return py_impl(self, key)

    def registrations() -> tuple[Any, ...]:
        # An operator becomes composite through the C++ dispatcher or through py_impl: watch both.
        return python_kernels, torch._C._dispatch_get_registrations_for_dispatch_key(_COMPOSITE.name)

    @functools.wraps(stock)
    def collect() -> set[Any]:
        nonlocal seen, listing
        if (now := registrations()) != seen:
            materialize()  # once, where torch does it again for each of some 40 namespaces
            utils._materialize_cpp_cia_ops = lambda: None
            try:
                seen, listing = now, stock()
            finally:
                utils._materialize_cpp_cia_ops = materialize
        return listing.copy()

    torch._ops.OperatorBase.py_impl = counting_py_impl  # type: ignore[method-assign, assignment]
    replace_everywhere(stock, collect)


def _remember_kernels() -> None:
    from torch._subclasses import fake_impls

    stock = exported_program._override_composite_implicit_decomp
    rules = fake_impls.op_implementations_dict
    # From 2.16, torch removes only the fake-tensor rules that it added. Before that, it removes an operator's own too.
    keeps_own_rules = "registered_fake_ops" in inspect.getsource(stock)
    # operator -> (its Python kernels beforehand, those that torch gave it, the fake-tensor rule that torch gave it)
    learned: dict[Any, tuple[dict[Any, Any], dict[Any, Any], Any]] = {}

    def learn(table: dict[Any, Callable[..., Any]]) -> None:
        before = {op: (op.py_kernels.copy(), rules.get(op)) for op in table}
        for op in table:
            fake_impls._deregister_op_impl(op)
        with stock(table):
            for op in table:
                learned[op] = (before[op][0], op.py_kernels.copy(), rules[op])
        for op, (_, rule) in before.items():
            if rule is not None:
                fake_impls.register_op_impl(op)(rule)

    @functools.wraps(stock)
    @contextlib.contextmanager
    def override(table: dict[Any, Callable[..., Any]]) -> Iterator[None]:
        if new := {op: fn for op, fn in table.items() if op not in learned or learned[op][0] != op.py_kernels}:
            learn(new)
        patched = [(op, decomposition, *learned[op]) for op, decomposition in table.items()]
        kept = {op for op in table if op in rules} if keeps_own_rules else set()
        for op, decomposition, _, kernels, rule in patched:
            op.py_kernels.update(kernels)
            op.py_kernels[_COMPOSITE] = decomposition
            op._dispatch_cache.clear()
            if op not in rules:
                fake_impls.register_op_impl(op)(rule)
        try:
            yield
        finally:
            for op, _, original, _, _ in patched:
                op.py_kernels.clear()
                op.py_kernels.update(original)
                op._dispatch_cache.clear()
                if op not in kept:
                    fake_impls._deregister_op_impl(op)

    replace_everywhere(stock, override)


SHORTCUTS = (
    Shortcut(
        "composite_listing",
        _remember_listing,
        (
            "torch._export.utils:_collect_all_valid_cia_ops",
            "torch._export.utils:_collect_all_valid_cia_ops_for_namespace",
            "torch._export.utils:_materialize_cpp_cia_ops",
            "torch._export.utils:_is_cia_op",
            "torch._ops:OperatorBase.py_impl",
        ),
    ),
    Shortcut(
        "composite_kernels",
        _remember_kernels,
        (
            "torch.export.exported_program:_override_composite_implicit_decomp",
            "torch._subclasses.fake_impls:register_op_impl",
            "torch._subclasses.fake_impls:_is_op_registered_to_fake_rule",
            "torch._subclasses.fake_impls:_deregister_op_impl",
            "torch._ops:OperatorBase.py_impl",
        ),
    ),
)
