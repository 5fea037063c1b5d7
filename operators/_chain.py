"""Joins calls into one, each taking the result of the one before."""

from typing import Any

from etsuite.cases.calls import Call, call


def chain(*steps: Call) -> Call:
    """In a step's positional arguments, or a list among them, `...` stands for the previous result."""
    joined = call(_run, *((step.function, step.args, step.kwargs) for step in steps))
    joined = joined.about(*(op for step in steps for op in step.extra_ops))
    return joined.tagged("chain", *(tag for step in steps for tag in step.extra_tags))


def _run(*steps: Any) -> Any:
    result = None
    for function, args, kwargs in steps:
        result = function(*[_fill(arg, result) for arg in args], **kwargs)
    return result


def _fill(arg: Any, result: Any) -> Any:
    if isinstance(arg, list):
        return [_fill(item, result) for item in arg]
    return result if arg is ... else arg
