"""One rule for each operator of generated networks.

A rule adds operators after `x`, and returns their result. It need not check that they fit: if eager mode refuses them,
or their values die or blow up, they are taken back. To add a rule, raise `ids.VERSION` and give that as its `since`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch.utils import _pytree as pytree

from etsuite.graphs.network import Network, Unfit, Value
from etsuite.sketch.graph import Ref

Add = Callable[[Network, Value], Value | list[Value]]
F = TypeVar("F", bound=Add)


@dataclass(frozen=True)
class Rule:
    add: Add
    weight: int  # how often it is chosen
    ranks: Sequence[int]  # of `x`
    since: int  # the first version of graphs that has it


RULES: list[Rule] = []


def rule(weight: int, ranks: Sequence[int] = (2, 3, 4, 5), since: int = 1) -> Callable[[F], F]:
    def register(add: F) -> F:
        RULES.append(Rule(add, weight, ranks, since))
        return add

    return register


def _partner(net: Network, x: Value, broadcast: bool = True) -> Value:
    """A second operand: an earlier value of the same shape, a new input or a constant."""
    earlier = [value for value in net.values if value.shape == x.shape and value != x]
    if earlier and net.chance(0.7):
        return net.pick(*earlier)
    shape = list(x.shape)
    if broadcast and net.chance(0.6):
        shape = [size if net.chance(0.5) else 1 for size in shape][net.pick(*range(x.rank)) :]
    if net.chance(0.5) and len(net.inputs) < 3 and (not net.dynamic or shape == list(x.shape)):
        return net.input(*shape)
    return net.constant(*shape, low=-1.5, high=2, kind=net.pick("parameter", "buffer"))


def _filters(net: Network, x: Value) -> tuple[int, int, list[int]]:
    """The groups, the output channels and the kernel of a convolution."""
    channels = x.shape[1]
    groups = net.pick(1, 1, 1, 1, channels, channels, 1 if channels % 2 else 2)
    out = net.size(channels) if groups == 1 else groups * net.pick(1, 1, 2, 3)
    kernel = net.picks(x.rank - 2, *net.scale.kernels)
    if math.prod(x.shape) * out // groups * math.prod(kernel) > net.scale.most_products:
        raise Unfit
    return groups, out, kernel


# Layers


@rule(14, ranks=(3, 4, 5))
def convolution(net: Network, x: Value) -> Value:
    (groups, out, kernel), dims = _filters(net, x), x.rank - 2
    padding = [size // 2 for size in kernel] if net.chance(0.5) else net.picks(dims, 0, 0, 1, 2)
    stride, dilation = net.picks(dims, *net.scale.strides), net.picks(dims, 1, 1, 1, 1, 2)
    weight = net.weight(out, x.shape[1] // groups, *kernel)
    return net.call(f"conv{dims}d", x, weight, net.optional_bias(out), stride, padding, dilation, groups)


@rule(3, ranks=(3, 4))
def transposed_convolution(net: Network, x: Value) -> Value:
    (groups, out, kernel), dims = _filters(net, x), x.rank - 2
    stride = net.picks(dims, 1, 2, 2)
    padding, extra = net.picks(dims, 0, 0, 1), [net.pick(*range(size)) for size in stride]
    weight = net.weight(x.shape[1], out // groups, *kernel, terms=x.shape[1] // groups * math.prod(kernel))
    operator = "conv_transpose1d" if dims == 1 else "conv_transpose2d.input"
    return net.call(operator, x, weight, net.optional_bias(out), stride, padding, extra, groups, [1] * dims)


@rule(10)
def linear(net: Network, x: Value) -> Value:
    out = net.size(*x.shape)
    return net.call("linear", x, net.weight(out, x.shape[-1]), net.optional_bias(out))


@rule(6, ranks=(2, 3, 4))
def layer_with_norm(net: Network, x: Value) -> Value:
    y = batch_norm(net, linear(net, x) if x.rank == 2 else convolution(net, x))
    return clamping(net, y) if net.chance(0.7) else y


@rule(3)
def shared_layer(net: Network, x: Value) -> Value:
    """An earlier layer is called again."""
    layers = [step for step in net.steps if step.is_operator and net.constants.keys() & step.reads[1:]]
    step = net.pick(*layers)
    rest = pytree.tree_map_only(Ref, lambda ref: net.named(ref.name), step.args[1:])
    return net.call(step.target.removeprefix("aten."), x, *rest, **step.kwargs)


@rule(3)
def batch_norm(net: Network, x: Value) -> Value:
    size = x.shape[1]
    affine = (net.gain(size), net.bias(size)) if net.chance(0.9) else (None, None)
    statistics = net.constant(size), net.constant(size, low=0.4, high=2.5)
    return net.call("batch_norm", x, *affine, *statistics, False, 0.1, net.pick(1e-5, 1e-3, 0.1), False)


@rule(3)
def layer_norm(net: Network, x: Value) -> Value:
    shape = list(x.shape[net.pick(-1, -1, -2) :])
    if math.prod(shape) < 4:
        raise Unfit
    if net.chance(0.25):
        return net.call("rms_norm", x, shape, net.gain(*shape), 1e-3)
    return net.call("layer_norm", x, shape, net.gain(*shape), net.bias(*shape), net.pick(1e-5, 1e-2))


@rule(2, ranks=(3, 4))
def group_norm(net: Network, x: Value) -> Value:
    size = x.shape[1]
    if math.prod(x.shape[2:]) < 4:
        raise Unfit
    if net.chance(0.3):
        return net.call("instance_norm", x, net.gain(size), net.bias(size), None, None, True, 0.1, 1e-5, False)
    groups = net.pick(*(groups for groups in range(1, size + 1) if size % groups == 0))
    return net.call("group_norm", x, groups, net.gain(size), net.bias(size))


@rule(4, ranks=(3, 4))
def max_pool(net: Network, x: Value) -> Value:
    dims = x.rank - 2
    window = net.picks(dims, *net.scale.windows), net.picks(dims, 1, 2, 2), net.picks(dims, 0, 0, 1)
    return net.call(f"max_pool{dims}d", x, *window, [1] * dims, net.chance(0.15))


@rule(4, ranks=(3, 4))
def average_pool(net: Network, x: Value) -> Value:
    dims = x.rank - 2
    if net.chance(0.3):
        return net.call(f"adaptive_avg_pool{dims}d", x, net.picks(dims, 1, 1, 2, 3))
    window = net.picks(dims, *net.scale.windows), net.picks(dims, 1, 2, 2), net.picks(dims, 0, 0, 1)
    return net.call(f"avg_pool{dims}d", x, *window, net.chance(0.15), net.chance(0.5))


@rule(2, ranks=(3, 4))
def attention(net: Network, x: Value) -> Value:
    width, length = x.shape[-1], x.shape[-2]
    projected = [net.call("linear", x, net.weight(width, width)) if net.chance(0.5) else x for _ in range(3)]
    mask = net.pick("none", "none", "causal", "added")
    added = net.constant(length, length) if mask == "added" else None
    return net.call("scaled_dot_product_attention", *projected, added, 0.0, mask == "causal")


@rule(2)
def matmul(net: Network, x: Value) -> Value:
    if net.chance(0.4):
        return net.call("matmul", x, net.weight(x.shape[-1], net.size(*x.shape), terms=x.shape[-1]))
    product = net.call("matmul", x, net.call("transpose.int", _partner(net, x, broadcast=False), -1, -2))
    return net.call("mul.Tensor", product, x.shape[-1] ** -0.5)


@rule(4, ranks=(2,))
def recurrent_cell(net: Network, x: Value) -> Value | list[Value]:
    operator, gates = net.pick(("lstm_cell", 4), ("gru_cell", 3), ("rnn_tanh_cell", 1))
    hidden = net.pick(*(value for value in net.values if value.rank == 2 and value.shape[0] == x.shape[0]))
    rows = gates * hidden.shape[1]
    weights = net.weight(rows, x.shape[1]), net.weight(rows, hidden.shape[1]), net.bias(rows), net.bias(rows)
    if operator == "lstm_cell":
        return net.call_for_many(operator, x, [hidden, _partner(net, hidden, broadcast=False)], *weights)
    return net.call(operator, x, hidden, *weights)


@rule(2, ranks=(4,))
def squeeze_and_excite(net: Network, x: Value) -> Value:
    means, size = net.call("mean.dim", x, [2, 3], True), x.shape[1]
    gate = net.call("conv2d", means, net.weight(size, size, 1, 1), net.bias(size))
    return net.call("mul.Tensor", x, net.call(net.pick("sigmoid", "hardsigmoid"), gate))


# Elementwise


@rule(10)
def clamping(net: Network, x: Value) -> Value:
    if net.chance(0.6):
        return net.call("relu", x)
    bounds = net.pick((0.0, 6.0), (0.0, 6.0), (-1.0, 1.0), (0.0, 1.5), (-0.5, 2.0))
    return net.call(net.pick("hardtanh", "hardtanh", "clamp"), x, *bounds)


@rule(9)
def activation(net: Network, x: Value) -> Value:
    names = "sigmoid", "tanh", "gelu", "silu", "hardswish", "hardsigmoid", "elu", "abs", "neg"
    return net.call(net.pick(*names), x)


@rule(2)
def leaky(net: Network, x: Value) -> Value:
    if net.chance(0.5):
        return net.call("leaky_relu", x, net.pick(0.01, 0.2))
    return net.call("prelu", x, net.constant(net.pick(1, x.shape[1]), low=0.1, high=0.5, kind="parameter"))


@rule(2)
def function_of_a_positive(net: Network, x: Value) -> Value:
    positive = net.call("add.Tensor", net.call(net.pick("sigmoid", "abs"), x), 0.5)
    if net.chance(0.4):
        return net.call("div.Tensor", _partner(net, x), positive)
    return net.call(net.pick("sqrt", "rsqrt", "log", "reciprocal"), positive)


@rule(14)
def arithmetic(net: Network, x: Value) -> Value:
    operator = net.pick(*["add.Tensor"] * 4, *["mul.Tensor"] * 3, "sub.Tensor", "sub.Tensor", "maximum", "minimum")
    return net.call(operator, *net.shuffled([x, x if net.chance(0.05) else _partner(net, x)]))


@rule(3)
def with_scalar(net: Network, x: Value) -> Value:
    return net.call(net.pick("add.Tensor", "mul.Tensor", "sub.Tensor", "div.Tensor"), x, net.pick(0.5, 2.0, -1.5, 3))


@rule(1)
def running_total(net: Network, x: Value) -> Value:
    """A buffer that the model writes. It counts the calls, in small steps."""
    total = net.constant(*x.shape[1:] if x.rank > 2 else (1, x.shape[1]))
    return net.call("add.Tensor", x, net.call("add_.Tensor", total, 0.125))


# Reductions


@rule(3)
def softmax(net: Network, x: Value) -> Value:
    return net.call(net.pick("softmax.int", "softmax.int", "log_softmax.int"), x, net.pick(-1, net.dim(x)))


@rule(4)
def reduction(net: Network, x: Value) -> Value:
    dims = [net.dim(x)] if net.chance(0.6) else net.pick([-2, -1], [x.rank - 2, x.rank - 1], [1, -1])
    return net.call(net.pick("mean.dim", "mean.dim", "sum.dim_IntList", "amax"), x, dims, net.chance(0.6))


# Joins, splits and other moves


@rule(7)
def join(net: Network, x: Value) -> Value:
    dim = net.dim(x) % x.rank
    if net.chance(0.2):
        return net.call("stack", [x, _partner(net, x, broadcast=False)], dim)
    others = [*x.shape[:dim], *x.shape[dim + 1 :]]
    fitting = [y for y in net.values if y != x and y.rank == x.rank and [*y.shape[:dim], *y.shape[dim + 1 :]] == others]
    parts = net.shuffled(fitting)[: net.pick(1, 1, 2, 5)] or [_partner(net, x, broadcast=False)]
    return net.call("cat", net.shuffled([x, *parts]), net.pick(dim, dim - x.rank))


@rule(3)
def split(net: Network, x: Value) -> list[Value]:
    dim = net.dim(x)
    first = net.pick(*range(1, x.shape[dim]))
    if net.chance(0.5):
        return net.call_for_many("chunk", x, 2, dim)
    return net.call_for_many("split_with_sizes", x, [first, x.shape[dim] - first], dim)


@rule(4)
def part(net: Network, x: Value) -> Value:
    dim = net.dim(x)
    start = net.pick(*range(x.shape[dim]))
    if net.chance(0.3):
        return net.call("select.int", x, dim, net.pick(start, -1))
    return net.call("slice.Tensor", x, dim, start, net.pick(*range(start, x.shape[dim])) + 1, net.pick(1, 1, 1, 2))


@rule(6)
def reshape(net: Network, x: Value) -> Value:
    dim = net.dim(x) % x.rank
    if net.chance(0.5):
        return net.call("flatten.using_ints", x, dim, net.pick(-1, dim + 1))
    factor = net.pick(*(size for size in range(2, x.shape[dim]) if x.shape[dim] % size == 0))
    shape = [*x.shape[:dim], factor, x.shape[dim] // factor, *x.shape[dim + 1 :]]
    return net.call("reshape", x, [-1, *shape[1:]])


@rule(7)
def permute(net: Network, x: Value) -> Value:
    if net.chance(0.5):
        return net.call("transpose.int", x, *net.shuffled(range(x.rank))[:2])
    return net.call("permute", x, [0, *net.shuffled(range(1, x.rank))])


@rule(3)
def size_one(net: Network, x: Value) -> Value:
    if not (ones := [dim for dim, size in enumerate(x.shape) if size == 1]) or net.chance(0.3):
        return net.call("unsqueeze", x, net.dim(x))
    if net.chance(0.6):
        return net.call("squeeze.dim", x, net.pick(*ones))
    return net.call("expand", x, [net.size() if size == 1 else -1 for size in x.shape])


@rule(3)
def pad(net: Network, x: Value) -> Value:
    widths, mode = net.picks(net.pick(2, 4, 4), 0, 1, 1, 2), net.pick("constant", "constant", "reflect", "replicate")
    return net.call("pad", x, widths, mode, net.pick(None, None, 0.5) if mode == "constant" else None)


@rule(3, ranks=(4,))
def resize(net: Network, x: Value) -> Value:
    target = (None, [2.0, 2.0]) if net.chance(0.6) else ([net.size(), net.size()], None)
    if net.chance(0.5):
        return net.call("upsample_nearest2d.vec", x, *target)
    return net.call("upsample_bilinear2d.vec", x, target[0], net.chance(0.4), target[1])


@rule(2)
def rearrange(net: Network, x: Value) -> Value:
    times = [net.pick(1, 1, 2) for _ in x.shape]
    moves = ("flip", [net.dim(x)]), ("repeat", times), ("pixel_shuffle", 2), ("pixel_unshuffle", 2), ("clone",)
    operator, *args = net.pick(*moves, ("dropout", 0.1, False))
    return net.call(str(operator), x, *args)
