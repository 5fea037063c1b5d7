"""Reading and writing through indices and masks."""

import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.declare import Vary
from etsuite.cases.operands import constant, dynamic, index, layer, mask, tensor, weight
from etsuite.cases.values import between, exactly, ties
from etsuite.operators._aten import aten
from etsuite.operators._declare import LARGE_INT32, NHWC, ONE_CHANNEL, ONE_PIXEL, SHAPE, cases, empty, forms, single

X = tensor(*SHAPE)
N = dynamic("n", 1, 6)
_dtypes: Vary = [ax.any_float, LARGE_INT32, (ax.int8, ax.int64, ax.boolean)]

index_ = forms(
    "index",
    # Some backends take only int32 indices, or int64 ones that are constant.
    cross=[ax.int32_index, ax.last_constant],
    vary=[*NHWC, *_dtypes, ax.first_constant, *empty(1, 2, 3), ax.dynamic_dim(3)],
    first_dim=call(lambda x, i: x[i], X, index(5, below=2)),
    second_dim=call(lambda x, i: x[:, i], X, index(4, below=3)),
    negative=call(lambda x, i: x[i], tensor(4, 3, 2, 2), index(5, below=4, negative=True)),
    negative_last_dim=call(lambda x, i: x[..., i], X, index(2, 3, below=5, negative=True)),
    adjacent=call(lambda x, i, j: x[i, j], X, index(4, 1, below=2), index(3, below=3)),
    adjacent_negative=call(
        lambda x, i, j: x[:, i, j], X, index(4, below=3, negative=True), index(4, below=4, negative=True)
    ),
    apart=call(lambda x, i, j: x[:, i, :, j], X, index(3, below=3), index(3, below=5)),
)
index_forms = forms(
    "index",
    rank0_index=call(lambda x, i: aten("index.Tensor")(x, [i]), tensor(4, 5), index(below=4)),
    empty_index=call(lambda x, i: x[i], tensor(4, 5), index(0, below=4)),
    every_dim=call(
        lambda x, i, j: x[i, j],
        tensor(4, 5),
        index(6, below=4, dtype=torch.int32),
        index(6, below=5, dtype=torch.int32),
    ),
    rank1=call(lambda x, i: x[i], tensor(7), index(2, 3, below=7, dtype=torch.int32)),
    python_list=call(lambda x: x[:, [2, -3, 2]], X).tagged("negative_index"),
    dynamic_index=call(lambda x, i: x[i], tensor(4, 5), index(N, below=4)),
    bool_mask=call(lambda x, m: x[m], tensor(4, 5), mask(4, 5)),
    bool_mask_rows=call(lambda x, m: x[m], tensor(4, 5), mask(4)),
)


@cases(
    dim=[1, 0, 2, -1],
    cross=[ax.int32_index],
    vary=[
        ax.channels_last,
        ONE_PIXEL,
        *_dtypes,
        ax.last_constant,
        *empty(0, 2, 3),
        ax.dynamic_batch,
        ax.rank7,
        ax.shaped(4, 3),
    ],
)
def index_select(dim: int) -> Call:
    return call(torch.index_select, X, dim, index(6, below=SHAPE[dim]))


index_select_forms = forms(
    "index_select",
    rank0_index=call(torch.index_select, tensor(4, 5), 1, index(below=5)),
    empty_index=call(torch.index_select, tensor(4, 5), 0, index(0, below=4)),
    rank1=call(torch.index_select, tensor(7), 0, index(4, below=7, dtype=torch.int32)),
    from_weight=call(torch.index_select, weight(6, 4), 0, index(3, below=6, dtype=torch.int32)),
)


@cases(
    dim=[1, 0, 2, -1],
    vary=[
        ax.channels_last,
        ax.int32_index,
        *_dtypes,
        ax.first_channels_last,
        ax.first_constant,
        ax.last_constant,
        ONE_PIXEL,
        *ax.any_empty,
        ax.dynamic_batch,
        ax.rank7,
    ],
)
def gather(dim: int) -> Call:
    return call(torch.gather, X, dim, index(*SHAPE, below=SHAPE[dim]))


gather_forms = forms(
    "gather_sizes",
    "gather",
    cross=[ax.int32_index],
    smaller_index=call(torch.gather, tensor(3, 4, 5), 1, index(2, 3, 2, below=4)),
    longer_index=call(torch.gather, tensor(3, 4), -1, index(3, 9, below=4)),
    rank2_dim0=call(torch.gather, tensor(3, 4), 0, index(5, 4, below=3)),
    rank3=call(torch.gather, tensor(2, 4, 3), 1, index(2, 5, 3, below=4)),
    rank0=call(torch.gather, tensor(), 0, index(below=1)),
)
take_along_dim = single(
    "take_along_dim",
    call(torch.take_along_dim, tensor(4, 5), index(1, 3, below=5), 1),
    [],
    ("take_along_dim", "gather"),
)


@cases(
    shape=[(2, 5), (6,), (), (2, 2, 3), (1, 1), (0, 3), (N, 3)],
    vary=[ax.int32_index, ax.float16, ax.other_float],
)
def embedding(shape: tuple[int, ...]) -> Call:
    return call(F.embedding, index(*shape, below=7), weight(7, 6))


embedding_forms = forms(
    "embedding",
    padding_idx=call(F.embedding, index(2, 7, below=7), weight(7, 6), padding_idx=2),
    weight_as_input=call(F.embedding, index(2, 5, below=7, dtype=torch.int32), tensor(7, 6)),
    wide=call(layer(nn.Embedding, 300, 33), index(2, 5, below=300)),
)


bag_overload = forms(
    "embedding_bag",
    offsets=call(
        lambda w, i, starts: aten("_embedding_bag")(w, i, starts)[0],
        weight(7, 6),
        index(6, below=7),
        constant(3, dtype=torch.int64, values=exactly([0, 1, 4])),
    ),
)


@cases(op="embedding_bag", mode=["sum", "mean", "max"])
def embedding_bag(mode: str) -> Call:
    return call(layer(nn.EmbeddingBag, 7, 6, mode=mode), index(3, 4, below=7))


def _written(dim: int) -> tuple[int, ...]:
    return tuple(size - (axis == dim % 4) for axis, size in enumerate(SHAPE))


@cases(
    dim=[1, 0, -1],
    cross=[ax.channels_last],
    vary=[
        *_dtypes,
        ax.first_channels_last,
        ONE_PIXEL,
        *empty(0, 2, 3),
        ax.dynamic_batch,
        ax.first_constant,
        ax.last_constant,
    ],
)
def scatter(dim: int) -> Call:
    return call(torch.scatter, X, dim, index(*_written(dim), below=SHAPE[dim], unique_along=dim), tensor(*SHAPE))


@cases(
    op="scatter",
    dim=[1, -1],
    tags=["scalar"],
    vary=[ax.channels_last, ONE_PIXEL, *empty(0, 2, 3), ax.any_float, ax.int32],
)
def scatter_value(dim: int) -> Call:
    return call(torch.scatter, X, dim, index(*_written(dim), below=SHAPE[dim], unique_along=dim), -2.5)


@cases(
    dim=[1, 0, -1],
    cross=[ax.channels_last],
    vary=[*_dtypes, ONE_PIXEL, *ax.any_empty, ax.dynamic_batch, ax.shaped(4, 3)],
)
def scatter_add(dim: int) -> Call:
    return call(torch.scatter_add, X, dim, index(*SHAPE, below=SHAPE[dim]), tensor(*SHAPE))


scatter_add_forms = forms(
    "scatter_add",
    larger_source=call(torch.scatter_add, tensor(4, 5), 0, index(2, 3, below=4), tensor(3, 6)),
    rank0=call(torch.scatter_add, tensor(), 0, index(below=1), tensor()),
)


@cases(reduce=["sum", "amax", "mean"], include_self=[True, False], pairs=False)
def scatter_reduce(reduce: str, include_self: bool) -> Call:
    return call(
        torch.scatter_reduce, tensor(4, 5), 0, index(3, 5, below=4), tensor(3, 5), reduce, include_self=include_self
    )


def _distinct(count: int, below: int, negative: bool = False) -> object:
    return index(count, below=below, negative=negative, unique_along=0)


def _put_channels(x: torch.Tensor, where: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[:, where] = values
    return x


index_put = forms(
    "index_put",
    cross=[ax.int32_index],
    vary=[*_dtypes, *NHWC, ax.first_constant, ax.last_constant, *empty(1, 2, 3)],
    rows=call(torch.index_put, tensor(4, 3, 2, 5), [_distinct(2, 4)], tensor(2, 3, 2, 5)),
    negative=call(torch.index_put, tensor(5, 4), [_distinct(3, 5, negative=True)], tensor(3, 4)),
    two_indices=call(torch.index_put, tensor(5, 4), [_distinct(3, 5), _distinct(3, 4)], tensor(3)),
    broadcast_values=call(torch.index_put, tensor(5, 4), [_distinct(3, 5)], tensor(4)),
    rank0_value=call(torch.index_put, tensor(5, 4), [_distinct(3, 5)], tensor()),
    accumulate=call(torch.index_put, tensor(3, 4), [index(7, below=3)], tensor(7, 4), accumulate=True),
    second_dim=call(_put_channels, X, _distinct(2, 3), tensor(2, 2, 4, 5)),
    empty_index=call(torch.index_put, tensor(5, 4), [index(0, below=5)], tensor(0, 4)),
)
index_put_masks = forms(
    "index_put",
    bool_mask=call(torch.index_put, tensor(4, 5), [mask(4, 5)], tensor()),
    bool_mask_rows=call(torch.index_put, tensor(4, 5), [mask(4)], tensor(5)),
)
index_add = forms(
    "index_add",
    vary=[ax.int32_index, ax.channels_last, ONE_PIXEL],
    repeated=call(torch.index_add, X, 1, index(5, below=3), tensor(2, 5, 4, 5)),
    alpha=call(torch.index_add, tensor(4, 5), -1, index(3, below=5), tensor(4, 3), alpha=-2.0),
)
index_copy = forms(
    "index_copy",
    vary=[ax.channels_last, ONE_CHANNEL],
    third_dim=call(torch.index_copy, X, 2, _distinct(2, 4), tensor(2, 3, 2, 5)),
    negative_dim=call(torch.index_copy, tensor(4, 5), -1, _distinct(2, 5), tensor(4, 2)),
)
index_fill = single("index_fill", call(torch.index_fill, tensor(4, 5), 1, _distinct(2, 5), -1.5), [])


@cases(dim=[1, 0, -1], index=[1, -1], pairs=False, vary=[ax.channels_last, *_dtypes, ax.last_constant])
def select_scatter(dim: int, index: int) -> Call:
    return call(
        torch.select_scatter, X, tensor(*(size for axis, size in enumerate(SHAPE) if axis != dim % 4)), dim, index
    )


select_scatter_thin = forms(
    "select_scatter",
    one_channel_channels_last=call(torch.select_scatter, tensor(2, 1, 4, 5, channels_last=True), tensor(2, 1, 5), 2, 1),
)
slice_scatter = forms(
    "slice_scatter",
    vary=[
        *_dtypes,
        ax.channels_last,
        ax.first_channels_last,
        ONE_PIXEL,
        *empty(0, 2, 3),
        ax.dynamic_batch,
        ax.first_constant,
        ax.last_constant,
    ],
    channels=call(torch.slice_scatter, X, tensor(2, 2, 4, 5), 1, 1),
    step=call(torch.slice_scatter, X, tensor(2, 3, 4, 2), -1, 1, None, 2),
    negative_bounds=call(torch.slice_scatter, X, tensor(2, 3, 2, 5), 2, -3, -1),
    end_past_the_size=call(torch.slice_scatter, X, tensor(1, 3, 4, 5), 0, 1, 100),
    nothing=call(torch.slice_scatter, X, tensor(2, 0, 4, 5), 1, 2, 2),
)
diagonal_scatter = single("diagonal_scatter", call(torch.diagonal_scatter, tensor(4, 5), tensor(4), 1), [])
masked_scatter = forms(
    "masked_scatter",
    vary=[ax.channels_last, ONE_CHANNEL, ax.rank0, ax.any_float, ax.int32, ax.empty(1)],
    same_shape=call(torch.masked_scatter, X, mask(*SHAPE), tensor(70)),
    broadcast_mask=call(torch.masked_scatter, tensor(4, 6), mask(6), tensor(3, 5)),
)
masked_select = forms(
    "masked_select",
    vary=[ax.channels_last, ONE_CHANNEL, ax.rank0, ax.any_float, ax.int32, ax.empty(1)],
    same_shape=call(torch.masked_select, X, mask(*SHAPE)),
    broadcast=call(torch.masked_select, tensor(4, 1), mask(6)),
    nothing=call(torch.masked_select, tensor(4, 5), mask(4, 5, values=exactly(False))).tagged("empty"),
)
nonzero = single(
    "nonzero",
    call(torch.nonzero, tensor(*SHAPE, values=ties)),
    [ax.channels_last, ONE_CHANNEL, ax.rank0, ax.boolean, ax.float16, ax.shaped(9), ax.empty(1), ax.nonfinite],
)
one_hot = single("one_hot", call(F.one_hot, index(2, 4, below=5), 5), [])
repeat_counts = forms(
    "repeat_interleave",
    counts=call(
        torch.repeat_interleave,
        tensor(3, 4),
        constant(3, dtype=torch.int64, values=exactly([2, 0, 3])),
        0,
        output_size=5,
    ),
)
item = single(
    "item",
    call(lambda x, n: x * n.item(), tensor(4, 5), tensor(dtype=torch.int64, values=between(2, 5))),
    [],
    ("item", "local_scalar_dense", "mul"),
)
