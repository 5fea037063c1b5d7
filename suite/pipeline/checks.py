"""Ready checks for `Pipeline.check`. Each looks at the newest graph that the stages before it have made.

After `lower`, that graph holds what was left on the CPU. An operator is a short name (`softmax`) or an overload.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from etsuite.flow.definition import Stage, Trial
from etsuite.operator_facts import short_op


class CheckFailed(AssertionError):
    """A check of a pipeline does not hold."""


def _require(holds: object, message: str) -> None:
    if not holds:
        raise CheckFailed(message)


def _operators(trial: Trial) -> list[str]:
    """Return the overload of each node of the newest graph."""
    from etsuite.evaluator.nodes import nodes_of, op_name

    modules: list[Any]
    if trial.lowering:
        modules = [trial.lowered.module]
    elif trial.exported:
        modules = [trial.program.graph_module]
    else:
        modules = list(trial.quantized_methods.values()) or [trial.float_program.graph_module]
    names = (op_name(node) for module in modules for node in nodes_of(module.graph, module))
    return sorted(filter(None, names))


def _matching(op: str, names: list[str]) -> list[str]:
    if op.count(".") == 2:
        return [name for name in names if name == op]
    return [name for name in names if short_op(op) in (short_op(name), short_op(name).removesuffix("_copy"))]


def ops_present(*ops: str) -> Stage:
    def check(trial: Trial) -> None:
        names = _operators(trial)
        for op in ops:
            _require(_matching(op, names), f"{op} is not in the graph, which has: {_listed(names)}")

    return check


def ops_absent(*ops: str) -> Stage:
    def check(trial: Trial) -> None:
        for op in ops:
            _require_known(op)
            found = _matching(op, _operators(trial))
            _require(not found, f"the graph still has {_listed(found)}")

    return check


def op_counts(counts: Mapping[str, int]) -> Stage:
    """Check that the graph has exactly so many nodes of each of these operators. Others are not counted."""

    def check(trial: Trial) -> None:
        names = _operators(trial)
        for op, wanted in counts.items():
            _require_known(op)
            found = len(_matching(op, names))
            _require(
                found == wanted, f"{op} is in the graph {found} times, expected {wanted}. It has: {_listed(names)}"
            )

    return check


def _require_known(op: str) -> None:
    """A misspelt operator would be absent from every graph."""
    import torch

    known = [name.replace("::", ".") + "." for name in torch._C._dispatch_get_all_op_names()]
    _require(_matching(short_op(op), known), f"there is no operator named {op}")


def _listed(names: list[str]) -> str:
    counts = Counter(names)
    return ", ".join(name if number == 1 else f"{name} x{number}" for name, number in counts.items()) or "nothing"


def delegate_count(number: int) -> Stage:
    def check(trial: Trial) -> None:
        _require(trial.lowering, "delegates can be counted only after the lower stage")
        _require(len(trial.delegates) == number, f"{len(trial.delegates)} delegates, expected {number}")

    return check


def quantize_nodes_present() -> Stage:
    def check(trial: Trial) -> None:
        _require(any("quantize" in name.split(".")[1] for name in _operators(trial)), "the graph has no quantize node")

    return check


def _floor(field: str, least: float) -> Stage:
    def check(trial: Trial) -> None:
        value = trial.comparison.judgement.figures.get(field) if trial.comparison else None
        _require(value is not None, f"{field} is known only after the compare stage, for an output with values")
        _require(value is not None and value >= least, f"{field} is {value:.6g}, under {least:g}")

    return check


def min_snr(db: float) -> Stage:
    return _floor("snr_db", db)


def min_cosine(cosine: float) -> Stage:
    return _floor("cosine", cosine)
