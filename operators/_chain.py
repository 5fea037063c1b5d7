"""The parts of a case of several operators."""

from typing import Any

from torch import Tensor

from etsuite.cases.calls import Call, call

CONV, TRANSPOSED, PAD = "conv2d convolution", "conv_transpose2d convolution", "constant_pad_nd pad"


def step(ops: str, function: Any, *args: Any, **kwargs: Any) -> Call:
    """A call that is about the operators named in `ops`."""
    return call(function, *args, **kwargs).about(*ops.split())


def fork(x: Tensor, producer: Any, first: Any, second: Any) -> tuple[Tensor, Tensor]:
    y = producer(x)
    return first(y), second(y)


def same(y: Tensor) -> Tensor:
    return y


def chain(*steps: Call) -> Call:
    """In a step's positional arguments, or a list among them, `...` stands for the previous result."""
    joined = call(_run, *((step.function, step.args, step.kwargs) for step in steps))
    joined = joined.about(*(op for step in steps for op in step.extra_ops))
    return joined.tagged("chain", *(tag for step in steps for tag in step.extra_tags))


def together(*steps: Call) -> Call:
    """One program that returns the result of each step. The oracle judges every output by itself."""
    joined = call(_run_each, *((step.function, step.args, step.kwargs) for step in steps))
    joined = joined.about(*(op for step in steps for op in step.extra_ops))
    return joined.tagged(*(tag for step in steps for tag in step.extra_tags))


def apply(step: Call, value: Tensor) -> Any:
    """A step that has no operands, on `value`."""
    return _run((step.function, step.args, step.kwargs), result=value)


def _run(*steps: Any, result: Any = None) -> Any:
    for function, args, kwargs in steps:
        result = function(*[_fill(arg, result) for arg in args], **kwargs)
    return result


def _run_each(*steps: Any) -> tuple[Any, ...]:
    return tuple(_run(step) for step in steps)


def _fill(arg: Any, result: Any) -> Any:
    if isinstance(arg, list):
        return [_fill(item, result) for item in arg]
    return result if arg is ... else arg
