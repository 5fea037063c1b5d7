"""Every lowering builds torch's table of decompositions several times, and asks the same of each operator in it."""

import functools
from typing import Any

import torch
from torch import _decomp
from torch._export import utils

from . import Shortcut, replace_everywhere


def _remember_tables() -> None:
    stock, check = _decomp._core_aten_decompositions_post_autograd, utils._check_valid_to_preserve
    registry = _decomp.global_decomposition_table["post_autograd"]
    seen: list[Any] = []
    table: dict[Any, Any] = {}
    preservable: dict[int, Any] = {}  # operators by their ids, which hash faster than they do

    @functools.wraps(stock)
    def core_table() -> dict[Any, Any]:
        nonlocal seen, table
        if (now := list(registry.values())) != seen:
            seen, table = now, stock()
        return table.copy()

    @functools.wraps(check)
    def can_be_preserved(op: Any) -> bool:
        # An operator may get its kernel later, so only a yes is kept. A library other than ATen may be unloaded.
        if id(op) in preservable:
            return True
        if not check(op):
            return False
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten":
            preservable[id(op)] = op
        return True

    replace_everywhere(stock, core_table)
    replace_everywhere(check, can_be_preserved)


SHORTCUTS = (
    Shortcut(
        "decomposition_table",
        _remember_tables,
        (
            "torch._decomp:_core_aten_decompositions_post_autograd",
            "torch._decomp:get_decompositions",
            "torch._export.utils:_check_valid_to_preserve",
        ),
    ),
)
