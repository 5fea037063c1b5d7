"""Puts a call among neighbours. A backend fuses, lays out and quantizes an operator by what is around it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from etsuite.cases.calls import Call
from etsuite.cases.generated.aten_call import live_output
from etsuite.cases.operands import LayerSpec, TensorSpec, constant, layer, tensor


class Site(NamedTuple):
    """The call, as a context sees it while the model runs."""

    results: Callable[..., list[Tensor]]  # takes values for the first so many data operands
    inputs: Sequence[Tensor]  # the data operands
    others: Sequence[Tensor]  # the other tensors, such as weights
    part: Any  # the layer or tensor that the context asked for

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def call(self, *given: Tensor) -> Tensor:
        """Return the first result."""
        return self.results(*given)[0]

    def on_each(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the result for data operands that have each been through `change`."""
        return self.call(*map(change, self.inputs))


Part = Callable[[TensorSpec, Tensor], LayerSpec | TensorSpec | None]


class Context(NamedTuple):
    ops: str  # that it adds
    model: Callable[[Site], Any]
    part: Part | None = None  # from the first operand and the result. It gives None where the context does not fit


def _conv_for(shape: Sequence[Any], dtype: torch.dtype) -> LayerSpec | None:
    if len(shape) != 4 or not isinstance(shape[1], int) or not dtype.is_floating_point:
        return None
    return replace(layer(nn.Conv2d, shape[1], shape[1], 1), dtype=dtype)


def _linear_for(shape: Sequence[Any], dtype: torch.dtype) -> LayerSpec | None:
    if not shape or not isinstance(shape[-1], int) or not dtype.is_floating_point:
        return None
    return replace(layer(nn.Linear, shape[-1], shape[-1]), dtype=dtype)


def _norm_for(shape: Sequence[Any], dtype: torch.dtype) -> LayerSpec | None:
    if len(shape) not in (2, 3, 4) or not dtype.is_floating_point:
        return None
    return replace(layer(nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d, shape[1]), dtype=dtype)


def _before(make: Callable[[Any, torch.dtype], LayerSpec | None]) -> Part:
    return lambda first, result: make(first.shape, first.dtype)


def _after(make: Callable[[Any, torch.dtype], LayerSpec | None]) -> Part:
    return lambda first, result: make(result.shape, result.dtype)


def _input_like_result(first: TensorSpec, result: Tensor) -> TensorSpec:
    return tensor(*result.shape, dtype=result.dtype)


def _constant_like_first(first: TensorSpec, result: Tensor) -> TensorSpec | None:
    sizes = [size for size in first.shape if isinstance(size, int)]
    return constant(*sizes, dtype=first.dtype, values=first.values) if len(sizes) == len(first.shape) else None


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return first | second if first.dtype == torch.bool else first + second


def _doubled(value: Tensor) -> Tensor:
    return _joined(value, value)


def _rotated(value: Tensor) -> Tensor:
    """Move the second dimension to the end, as from NCHW to NHWC. A matrix is transposed."""
    return value.movedim(1 if value.dim() > 2 else 0, -1)


def _rotated_back(value: Tensor) -> Tensor:
    return value.movedim(-1, 1 if value.dim() > 2 else 0)


def _also(result: Tensor, other: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    return result, other(result)


def _through_the_cpu(value: Tensor) -> Tensor:
    """Return a number that comes from an operator that few backends take."""
    return torch.atan2(value * value, value.abs() + 1).mean()


def _across_the_cpu(site: Site) -> Tensor:
    """Make the call twice, so that two delegates share its weights."""
    return site.call(site.x + _through_the_cpu(site.call()))


def _weight_read_elsewhere(site: Site) -> Tensor:
    """A second delegate reads the weight as it is. The call's own may have laid it out anew."""
    return site.others[0] * _through_the_cpu(site.call())


def _in_cond(site: Site) -> Any:
    def result_of(x: Tensor) -> Tensor:
        return site.call(x).clone()  # a branch may not return a view of its operand

    if not torch.compiler.is_exporting():  # in eager mode, `cond` compiles its branches, which takes seconds
        return result_of(site.x) if site.part.sum() > 0 else _doubled(result_of(site.x))
    return torch.cond(site.part.sum() > 0, result_of, lambda x: _doubled(result_of(x)), (site.x,))


_CONV = "conv2d convolution"
CONTEXTS = {
    "between_adds": Context("add", lambda site: _doubled(site.on_each(_doubled))),
    "after_conv": Context(_CONV, lambda site: site.call(site.part(site.x)), _before(_conv_for)),
    "then_conv": Context(_CONV, lambda site: site.part(site.call()), _after(_conv_for)),
    "then_relu": Context("relu", lambda site: site.call().relu()),
    "returned_and_read": Context("add", lambda site: _also(site.call(), _doubled)),
    "also_returned_channels_last": Context(
        "", lambda site: _also(site.call(), lambda y: y.to(memory_format=torch.channels_last))
    ),
    "twice": Context("add", lambda site: _joined(site.call(site.call()), site.part), _input_like_result),
    "repeated": Context("", lambda site: (site.call(), site.call())),
    "side_by_side": Context("add", lambda site: (site.call(), site.on_each(_doubled))),
    "returned_twice": Context("", lambda site: _also(site.call(), lambda y: y)),
    "operand_returned": Context("add", lambda site: _also(_doubled(site.x), site.call)),
    "beside_a_constant": Context("add", lambda site: _joined(site.call(site.part), site.call()), _constant_like_first),
    "after_relu": Context("relu", lambda site: site.on_each(torch.relu)),
    "after_linear": Context("linear", lambda site: site.call(site.part(site.x)), _before(_linear_for)),
    "then_linear": Context("linear", lambda site: site.part(site.call()), _after(_linear_for)),
    "then_batch_norm": Context("batch_norm", lambda site: site.part(site.call()), _after(_norm_for)),
    "between_permutes": Context("permute", lambda site: _rotated_back(site.on_each(_rotated))),
    "then_permute": Context("permute add", lambda site: _doubled(_rotated(site.call()))),
    "then_flatten": Context("flatten view add", lambda site: _doubled(site.call().flatten())),
    "after_view": Context("view", lambda site: site.on_each(lambda x: x.flatten().view(x.shape))),
    "after_slice": Context("slice", lambda site: site.on_each(lambda x: x[..., 1:])),
    "then_slice": Context("slice", lambda site: site.call()[..., 1:]),
    "then_cat": Context("cat", lambda site: torch.cat([site.call(), site.part], -1), _input_like_result),
    "across_the_cpu": Context("atan2 mul abs mean add", _across_the_cpu),
    "weight_read_elsewhere": Context("atan2 mul abs mean", _weight_read_elsewhere),
    "second_result": Context("", lambda site: site.results()[1]),
    "in_cond": Context("cond", _in_cond, lambda first, result: tensor(4)),
}


@dataclass(frozen=True)
class _Hole:
    """Stands for a data operand in a call's arguments."""

    position: int


def is_in_context(call: Call) -> bool:
    return getattr(call.function, "func", None) is _run


def in_context(call: Call, name: str) -> Call | None:
    """Return the call with the neighbours of one of the `CONTEXTS`, or None if it has no data or no such shape."""
    context = CONTEXTS[name]
    data = [spec for spec in call.data if spec.dtype == call.data[0].dtype]
    if not data:
        return None
    part = None
    if context.part:
        result = live_output(call)
        part = None if result is None else context.part(data[0], result)
        if part is None:
            return None
    holed = call.map(lambda spec: _Hole(data.index(spec)) if spec in data else spec)
    arguments = (data, part, holed.args, dict(holed.kwargs))
    made = replace(call, function=partial(_run, name, call.function), args=arguments, kwargs={})
    return made.tagged("chain").about(*context.ops.split())


def _run(
    name: str, function: Callable[..., Any], inputs: Sequence[Tensor], part: Any, args: Any, kwargs: Mapping[str, Any]
) -> Any:
    def results(*given: Tensor) -> list[Tensor]:
        values = [*given, *inputs[len(given) :]]
        filled_args, filled_kwargs = pytree.tree_map_only(_Hole, lambda hole: values[hole.position], (args, kwargs))
        return pytree.tree_leaves(function(*filled_args, **filled_kwargs))

    others = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return CONTEXTS[name].model(Site(results, inputs, others, part))
