"""Shapes of graph: branches, shared weights, mutated state and unusual outputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases import axes as ax
from etsuite.cases.operands import constant, dynamic, index, layer, scalar_input, state, tensor, weight
from etsuite.cases.values import exactly, positive
from etsuite.operators._chain import CONV, fork, same
from etsuite.operators._chain import step as graph
from etsuite.operators._declare import forms

X, Y = tensor(2, 4, 5, 6), tensor(2, 4, 5, 6)
ROWS = tensor(3, 4)


def conv(**options: Any) -> Any:
    return layer(nn.Conv2d, 4, 4, 3, padding=1, **options)


def norm() -> Any:
    return layer(nn.BatchNorm2d, 4)


def dense(**options: Any) -> Any:
    return layer(nn.Linear, 4, 4, **options)


def _gate(x: Tensor, squeeze: Any) -> Tensor:
    return x * squeeze(x.mean((2, 3), keepdim=True)).sigmoid()


residual = forms(
    "residual",
    "add",
    tags=["chain"],
    vary=[ax.channels_last, ax.float16, ax.dynamic_batch],
    conv2d=graph(f"{CONV} batch_norm relu", lambda x, c, n: (x + n(c(x))).relu(), X, conv(), norm()),
    relu_inside=graph(f"{CONV} relu", lambda x, c: x + c(x).relu(), X, conv()),
    two_convs=graph(CONV, lambda x, a, b: a(x) + b(x), X, conv(), conv(groups=4)),
    pooled=graph("max_pool2d", lambda x: x + F.max_pool2d(x, 3, 1, 1), X),
    linear=graph(
        "linear gelu layer_norm", lambda x, d, n: n(x + F.gelu(d(x))), tensor(2, 3, 4), dense(), layer(nn.LayerNorm, 4)
    ),
    gated=graph(f"{CONV} mean sigmoid mul", lambda x, c, s: x + _gate(c(x), s), X, conv(), layer(nn.Conv2d, 4, 4, 1)),
)


def _joined(x: Tensor, producer: Any, join: Any) -> Tensor:
    y = producer(x)
    return join(y.relu(), y)


# A fusion that overlooks the second consumer gives it the fused value.
two_consumers = forms(
    "two_consumers",
    CONV.split(),
    tags=["chain"],
    vary=[ax.channels_last],
    relu_and_output=graph("relu", fork, X, conv(), torch.relu, same),
    batch_norm_and_output=graph("batch_norm", fork, X, conv(), norm(), same),
    two_batch_norms=graph("batch_norm", fork, X, conv(), norm(), norm()),
    relu_and_hardtanh=graph("relu hardtanh", fork, X, conv(), torch.relu, F.hardtanh),
    conv_and_flatten=graph("flatten", fork, X, conv(), conv(), torch.flatten),
    pool_and_softmax=graph("max_pool2d softmax", fork, X, conv(), lambda y: F.max_pool2d(y, 2), lambda y: y.softmax(1)),
    equal_consumers=graph("sigmoid", fork, X, conv(), torch.sigmoid, torch.sigmoid),
    relu_added=graph("relu add", _joined, X, conv(), torch.add),
    relu_joined=graph("relu cat", _joined, X, conv(), lambda a, b: torch.cat([a, b], 1)),
    input_joined=graph("relu cat", lambda x, c: torch.cat([x, c(x).relu()], 1), X, conv()),
    branches_joined=graph("relu cat", lambda x, a, b: torch.cat([a(x).relu(), b(x)], 1), X, conv(), conv()),
    around_cumsum=graph("cumsum add", lambda x, c: (y := c(x)) + y.cumsum(1), X, conv()),
)
linear_consumers = forms(
    "linear_two_consumers",
    "linear",
    tags=["chain"],
    relu_and_output=graph("relu", fork, ROWS, dense(), torch.relu, same),
    batch_norm_and_output=graph("batch_norm", fork, ROWS, dense(), layer(nn.BatchNorm1d, 4), same),
    relu_added=graph("relu add", _joined, ROWS, dense(), torch.add),
    two_linears=graph("", fork, ROWS, same, dense(), dense()),
    input_joined=graph("relu cat", lambda x, d: torch.cat([x, d(x).relu()], 1), ROWS, dense()),
    gated=graph("chunk silu mul", lambda x, d: F.silu((y := d(x).chunk(2, -1))[0]) * y[1], ROWS, dense()),
)
# Passes that cancel or merge neighbours must compare their arguments.
neighbours = forms(
    "neighbours",
    "permute",
    tags=["chain"],
    inverse_permutes=graph("relu", lambda x: x.permute(0, 2, 3, 1).relu().permute(0, 3, 1, 2), X),
    same_permutes=graph("relu", lambda x: x.permute(0, 2, 3, 1).relu().permute(0, 2, 3, 1), X),
    permutes_around_add=graph("add", lambda x, b: (x.permute(0, 2, 3, 1) + b).permute(0, 3, 1, 2), X, weight(4)),
    permutes_around_softmax=graph("softmax", lambda x: x.permute(0, 2, 3, 1).softmax(-1).permute(0, 3, 1, 2), X),
    permutes_around_mean=graph("mean", lambda x: x.permute(0, 2, 3, 1).mean(1, True).permute(0, 3, 1, 2), X),
    permutes_around_pad=graph("pad", lambda x: F.pad(x.permute(0, 2, 3, 1), (1, 2)).permute(0, 3, 1, 2), X),
    permutes_into_cat=graph("cat", lambda x, y: torch.cat([x.permute(0, 2, 3, 1), y.permute(0, 2, 3, 1)], -1), X, Y),
    permute_view_permute=graph("reshape", lambda x: x.permute(0, 2, 1, 3).reshape(2, 20, 6).permute(2, 0, 1), X),
    permute_two_consumers=graph(
        "reshape sum", fork, X, lambda x: x.permute(0, 2, 1, 3), torch.flatten, lambda y: y.sum(1)
    ),
    unlike_permutes=graph("", fork, X, same, lambda y: y.permute(0, 1, 3, 2), lambda y: y.permute(0, 2, 1, 3)),
)
lookalikes = forms(
    "lookalikes",
    "add",
    tags=["chain"],
    alphas=graph("", lambda x, y: (torch.add(x, y, alpha=2), torch.add(x, y, alpha=3)), X, Y),
    swapped_operands=graph("sub", lambda x, y: (x - y) + 2 * (y - x), X, Y),
    softmax_dims=graph("softmax", lambda x: x.softmax(1) + x.softmax(2), X),
    slices=graph("slice", lambda x: x[:, :2] + x[:, 2:], X),
    int_and_float_scalar=graph("", lambda x: (x + 1, x + 1.0), tensor(3, 4, dtype=torch.int32)),
    equal_constants=graph(
        "mul", lambda x, a, b: x * a + b, X, constant(6, values=exactly(1.5)), constant(4, 1, 1, values=exactly(1.5))
    ),
    equal_values_unlike_shapes=graph(
        "mul",
        lambda x, a, b: x * a + b,
        tensor(2, 2),
        constant(2, values=exactly([1, 3])),
        constant(2, 1, values=exactly([[1], [3]])),
    ),
)

shared_conv = forms(
    "shared_conv2d",
    CONV.split(),
    tags=["shared", "chain"],
    vary=[ax.channels_last],
    twice=graph("relu", lambda x, c: c(c(x).relu()), X, conv()),
    two_inputs=graph("", lambda x, y, c: (c(x), c(y * 4)), X, Y, conv()),
    two_batch_norms=graph("batch_norm add", lambda x, y, c, m, n: m(c(x)) + n(c(y)), X, Y, conv(), norm(), norm()),
    two_batch_norms_no_bias=graph(
        "batch_norm add", lambda x, y, c, m, n: m(c(x)) + n(c(y)), X, Y, conv(bias=False), norm(), norm()
    ),
    one_batch_norm=graph("batch_norm add", lambda x, y, c, n: n(c(x)) + c(y), X, Y, conv(), norm()),
    with_its_batch_norm=graph("batch_norm", lambda x, c, n: n(c(n(c(x)))), X, conv(), norm()),
    shared_batch_norm=graph("batch_norm add", lambda x, a, b, n: n(a(x)) + n(b(x)), X, conv(), conv(), norm()),
    depthwise_twice=graph("", lambda x, c: c(c(x)), X, conv(groups=4)),
    grouped_twice=graph("", lambda x, c: c(c(x)), X, conv(groups=2)),
    two_strides=graph("", lambda x, w: (F.conv2d(x, w), F.conv2d(x, w, stride=2, padding=1)), X, weight(3, 4, 3, 3)),
    also_transposed=graph(
        "conv_transpose2d", lambda x, w: F.conv_transpose2d(F.conv2d(x, w), w), X, weight(3, 4, 2, 2)
    ),
    shared_bias=graph(
        "", lambda x, v, w, b: F.conv2d(F.conv2d(x, v, b), w, b), X, weight(4, 4, 1, 1), weight(4, 4, 2, 2), weight(4)
    ),
    weight_also_summed=graph(
        "sum mul",
        lambda x, w: F.conv2d(x, w) * w.sum((1, 2), True)[..., :1].view(3, 1, 1),
        X,
        weight(3, 4, 2, 2, values=positive),
    ),
)
shared_layers = forms(
    "shared",
    "add",
    tags=["shared", "chain"],
    conv1d=graph("conv1d convolution", lambda x, c: x + c(c(x)), tensor(2, 4, 6), layer(nn.Conv1d, 4, 4, 3, padding=1)),
    conv_transpose2d=graph(
        "conv_transpose2d convolution batch_norm",
        lambda x, y, c, m, n: m(c(x)) + n(c(y)),
        X,
        Y,
        layer(nn.ConvTranspose2d, 4, 4, 2),
        norm(),
        norm(),
    ),
    prelu=graph("prelu", lambda x, y, p: p(x) + p(y), X, Y, layer(nn.PReLU, 4)),
    batch_norm=graph("batch_norm", lambda x, y, n: n(x) + n(y), X, Y, norm()),
    layer_norm=graph("layer_norm", lambda x, y, n: n(x) + n(y), X, Y, layer(nn.LayerNorm, 6)),
    constant_in_two_layouts=graph(f"{CONV} mul", lambda x, c, k: c(x * k) + k, X, conv(), constant(1, 4, 5, 6)),
    constant_at_two_ranks=graph("", lambda x, y, k: (x + k, y + k), X, tensor(3, 6), constant(6)),
)
shared_linear = forms(
    "shared_linear",
    "linear",
    tags=["shared", "chain"],
    twice=graph("relu", lambda x, d: d(d(x).relu()), ROWS, dense()),
    two_ranks=graph("", lambda x, y, d: (d(x), d(y * 4)), ROWS, tensor(2, 3, 4), dense()),
    two_batch_norms=graph(
        "batch_norm add",
        lambda x, y, d, m, n: m(d(x)) + n(d(y)),
        ROWS,
        tensor(3, 4),
        dense(),
        layer(nn.BatchNorm1d, 4),
        layer(nn.BatchNorm1d, 4),
    ),
    across_partitions=graph("cumsum", lambda x, d: d(d(x).cumsum(0)), ROWS, dense()),
    also_transposed=graph("t", lambda x, w: F.linear(F.linear(x, w), w.t()), ROWS, weight(5, 4)),
    also_matmul=graph("matmul", lambda x, w: F.linear(x, w) @ w, ROWS, weight(5, 4)),
    two_biases=graph(
        "", lambda x, w, a, b: (F.linear(x, w, a), F.linear(x, w, b)), ROWS, weight(5, 4), weight(5), weight(5)
    ),
    tied_embedding=graph("embedding", lambda i, w: F.linear(F.embedding(i, w), w), index(2, 3, below=7), weight(7, 4)),
)


def _accumulate(x: Tensor, total: Tensor) -> Tensor:
    return total.add_(x) * 2


def _delay(x: Tensor, last: Tensor) -> Tensor:
    result = x - 0.5 * last
    last.copy_(x)
    return result


def _recur(x: Tensor, hidden: Tensor, cell: Any) -> Tensor:
    result = torch.tanh(cell(x) + hidden)
    hidden.copy_(result)
    return result


def _stream(x: Tensor, history: Tensor, smooth: Any) -> Tensor:
    window = torch.cat([history, x], -1)
    history.copy_(window[..., -2:])
    return smooth(window)


def _swap(x: Tensor, newer: Tensor, older: Tensor) -> Tensor:
    result = x + older
    older.copy_(newer)
    newer.copy_(x)
    return result


def _count(x: Tensor, calls: Tensor) -> Tensor:
    return x * calls.add_(1)


def _write_slice(x: Tensor, cache: Tensor) -> Tensor:
    cache[:, 1:3] += x
    return cache * 2


mutated = forms(
    "state",
    "copy",
    vary=[ax.float16, ax.int32],
    accumulate=graph("add mul", _accumulate, ROWS, state(3, 4)),
    returned=graph("add", Tensor.add_, state(3, 4), ROWS),
    read_before_write=graph("sub mul", _delay, ROWS, state(3, 4)),
    recurrent=graph("linear add tanh", _recur, ROWS, state(3, 4), dense()),
    streaming_conv1d=graph(
        "conv1d convolution cat slice", _stream, tensor(1, 3, 4), state(1, 3, 2), layer(nn.Conv1d, 3, 4, 3)
    ),
    after_conv2d=graph(f"{CONV} add tanh", _recur, X, state(2, 4, 5, 6), conv()),
    two_buffers=graph("add", _swap, ROWS, state(3, 4), state(3, 4)),
    counter=graph("add mul", _count, ROWS, state(1, dtype=torch.int32)),
    slice=graph("slice_scatter add mul", _write_slice, tensor(3, 2), state(3, 4)),
)


def _cache_copy(new: Tensor, position: Tensor, cache: Tensor) -> Tensor:
    return cache.index_copy_(2, position, new) * 2


def _cache_put(new: Tensor, position: Tensor, cache: Tensor) -> Tensor:
    cache[:, :, position] = new
    return cache * 2


def _decode(query: Tensor, key: Tensor, value: Tensor, position: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    keys[:, :, position] = key
    values[:, :, position] = value
    return F.scaled_dot_product_attention(query, keys, values)


def _position(count: Any) -> Any:
    return index(count, below=6, unique_along=0)


_TOKENS = dynamic("tokens", 1, 4)
kv_cache = forms(
    "kv_cache",
    "index_put",
    vary=[ax.int32_index, ax.float16],
    index_put=graph("mul", _cache_put, tensor(1, 2, 1, 4), _position(1), state(1, 2, 6, 4)),
    index_copy=graph("index_copy mul", _cache_copy, tensor(1, 2, 2, 4), _position(2), state(1, 2, 6, 4)),
    dynamic_tokens=graph("mul", _cache_put, tensor(1, 2, _TOKENS, 4), _position(_TOKENS), state(1, 2, 6, 4)),
    attention=graph(
        "scaled_dot_product_attention",
        _decode,
        *(tensor(1, 2, 1, 4) for _ in range(3)),
        _position(1),
        state(1, 2, 6, 4),
        state(1, 2, 6, 4),
    ),
)

signature = forms(
    "signature",
    "add",
    input_returned=graph("", lambda x: (x + 1, x), ROWS),
    output_twice=graph("", lambda x, y: (z := x + y, z), X, Y),
    constant_returned=graph("", lambda x, k: (x + k, k), ROWS, constant(4)),
    unused_input=graph("", lambda x, _, y: x + y, X, ROWS, Y),
    inputs_in_reverse=graph("mul", lambda x, y, z: z * y + x, tensor(4), ROWS, tensor(3, 1)),
    outputs_in_reverse=graph("mul", lambda x: ((y := x + 1) * x, y), ROWS),
    nested_outputs=graph("mul", lambda x, y: {"sum": x + y, "parts": [x * 2, (y * 3,)]}, X, Y),
    constants_only_branch=graph("mul", lambda x, a, b: x + a * b, ROWS, constant(4), weight(3, 1)),
    int_input=graph("", lambda x, n: x + n, ROWS, scalar_input(3)),
    bool_input=graph("mul", lambda x, flag: x + 1 if flag else x * 2, ROWS, scalar_input(True)),
    input_mutated=graph("mul", lambda x, y: x.add_(y) * 2, ROWS, tensor(3, 4)),
    size_as_operand=graph("sym_size", lambda x: x + x.shape[0], tensor(dynamic("n", 1, 6), 4)),
)
