"""Operators that rearrange one tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import dynamic, tensor
from etsuite.operators._aten import aten
from etsuite.operators._declare import (
    LARGE_INT32,
    MOVES,
    NHWC,
    ONE_CHANNEL,
    ONE_PIXEL,
    SHAPE,
    THIN,
    cases,
    empty,
    forms,
    single,
)

X = tensor(*SHAPE)
N = dynamic("n", 2, 7)
EDGES = [*NHWC, *ax.any_empty]


@cases(
    dims=[(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2), (3, 2, 1, 0), (-1, 0, -2, 1), (0, 1, 2, 3)],
    cross=[ax.channels_last],
    vary=[*MOVES, *THIN, *ax.any_empty, ax.size1(1), LARGE_INT32],
)
def permute(dims: tuple[int, ...]) -> Call:
    return call(torch.permute, X, dims)


permute_ranks = forms(
    "permute",
    rank0=call(torch.permute, tensor(), ()),
    rank1=call(torch.permute, tensor(5), (0,)),
    rank3=call(torch.permute, tensor(3, 4, 5), (2, 0, 1)),
    rank5=call(torch.permute, tensor(2, 3, 4, 2, 5), (0, 4, 1, 3, 2)),
    rank6=call(torch.permute, tensor(2, 3, 2, 2, 3, 2), (0, 1, 4, 2, 5, 3)),
    rank7=call(torch.permute, tensor(2, 3, 2, 1, 3, 2, 2), (6, 0, 4, 2, 5, 3, 1)),
    movedim=call(torch.movedim, X, 1, -1).about("movedim"),
)


@cases(op=("transpose", "permute"), dims=[(1, 2), (-1, -2), (0, 3), (2, 2)], vary=[*EDGES, *MOVES])
def transpose(dims: tuple[int, int]) -> Call:
    return call(torch.transpose, X, *dims)


t = single(
    "t", call(torch.t, tensor(4, 5)), [ax.shaped(5), ax.shaped(37, 19), ax.rank0, *empty(0, 1)], ("t", "permute")
)


@cases(
    op=("reshape", "view"),
    size=[(-1, 20), (-1,), (2, 5, 4, 3), (2, 3, 20), (1, 2, 3, 4, 5), (2, 3, 2, 2, 1, 5, 1)],
    vary=[ax.channels_last, ONE_CHANNEL, ax.empty(0), *MOVES],
)
def reshape(size: tuple[int, ...]) -> Call:
    return call(torch.reshape, X, size)


view = forms(
    "view",
    merge=call(Tensor.view, X, 6, 20),
    same_shape=call(Tensor.view, X, *SHAPE),
    to_rank0=call(Tensor.view, tensor(1, 1), ()),
    from_rank0=call(Tensor.view, tensor(), 1, 1),
    empty=call(Tensor.view, tensor(2, 0, 3), 0, 6),
    channels_last=call(Tensor.view, tensor(*SHAPE, channels_last=True), 2, 3, 20),
    dynamic_size=call(lambda x: x.view(x.shape[0], -1), tensor(N, 3, 4)),
    two_dynamic_sizes=call(lambda x: x.view(x.shape[1], x.shape[0], 2, 2), tensor(N, dynamic("m", 2, 5), 4)),
    bits_as_int32=call(Tensor.view, tensor(4, 5), torch.int32).tagged("int32"),
    resize=call(lambda x: x.clone().resize_(4, 5), X).about("resize"),
    numel=call(lambda x: x.view(x.numel()), tensor(N, 3)),
    unflatten=call(torch.unflatten, X, -2, (2, 2)).about("unflatten"),
)
flatten = single(
    "flatten",
    call(torch.flatten, X, 1),
    [ax.channels_last, ONE_CHANNEL, ax.shaped(2, 3, 1, 1) & ax.channels_last, *empty(0, 3)],
    ("flatten", "view"),
)


@cases(dim=[1, -1, (1, 3), 0, None], vary=[ax.channels_last, ONE_PIXEL, *ax.any_empty, *MOVES])
def squeeze(dim: Any) -> Call:
    return call(torch.squeeze, tensor(2, 1, 4, 1), *(() if dim is None else (dim,)))


squeeze_forms = forms(
    "squeeze",
    to_rank0=call(torch.squeeze, tensor(1, 1)),
    rank0=call(torch.squeeze, tensor(), 0),
    rank5_to_rank4=call(torch.squeeze, tensor(2, 3, 1, 4, 5), 2),
    batch_channels_last=call(torch.squeeze, tensor(1, 3, 4, 5, channels_last=True), 0),
)


@cases(dim=[1, 0, -1, -3], vary=[*EDGES, *MOVES, ax.shaped(3, 4, 5), ax.shaped(2, 3, 2, 2, 1, 2)])
def unsqueeze(dim: int) -> Call:
    return call(torch.unsqueeze, X, dim)


@cases(
    size=[(-1, 3, -1, -1), (2, 2, 3, 4, 5), (2, 1, 4, 5)], vary=[ax.channels_last, ONE_PIXEL, *empty(0, 2, 3), *MOVES]
)
def expand(size: tuple[int, ...]) -> Call:
    return call(Tensor.expand, tensor(2, 1, 4, 5), size)


expand_forms = forms(
    "expand",
    rank0=call(Tensor.expand, tensor(), 3, 4),
    to_empty=call(Tensor.expand, tensor(2, 1, 4), 2, 0, 4).tagged("empty"),
    last_dim=call(Tensor.expand, tensor(3, 1), 2, 3, 5),
    plane_channels_last=call(Tensor.expand, tensor(2, 3, 1, 1, channels_last=True), *SHAPE),
    dynamic_size=call(lambda x, y: x.expand(y.shape[0], -1) + y, tensor(1, 4), tensor(N, 4)).about("add"),
)


@cases(
    times=[(1, 2, 1, 3), (2, 1, 1, 1), (2, 1, 1, 2, 1), (1, 1, 1, 1), (1, 0, 1, 2)],
    vary=[*EDGES, *MOVES, ax.rank0, ax.shaped(5)],
)
def repeat(times: tuple[int, ...]) -> Call:
    return call(Tensor.repeat, X, times).tagged(*["empty"] * (0 in times))


@cases(dim=[1, -1, None], vary=[*NHWC, ax.int32])
def repeat_interleave(dim: int | None) -> Call:
    return call(torch.repeat_interleave, X, 2, dim)


@cases(
    dims=[(2,), (0,), (-1,), (1, 3), ()],
    cross=[ax.channels_last],
    vary=[*MOVES, *THIN, *ax.any_empty, ax.rank7, ax.size1(2)],
)
def flip(dims: tuple[int, ...]) -> Call:
    return call(torch.flip, X, dims)


roll = forms(
    "roll",
    vary=[*EDGES, *MOVES],
    one_dim=call(torch.roll, X, 1, 1),
    backwards=call(torch.roll, X, -2, -1),
    two_dims=call(torch.roll, X, (1, -2), (2, 3)),
    past_the_size=call(torch.roll, X, (7, -9), (1, 2)),
    same_dim_twice=call(torch.roll, X, (1, 2), (3, 3)),
    flattened=call(torch.roll, X, 7),
)


@cases(
    dim=[1, 0, -1],
    index=[1, -1],
    pairs=False,
    cross=[ax.channels_last],
    vary=[*MOVES, ONE_PIXEL, *empty(0, 2, 3), ax.rank7, ax.shaped(4, 3)],
)
def select(dim: int, index: int) -> Call:
    return call(torch.select, X, dim, index)


slice_ = forms(
    "slice",
    vary=[*EDGES, *MOVES, ax.dynamic_dim(1, 3), ax.rank7],
    channels=call(lambda x: x[:, 1:], X),
    batch=call(lambda x: x[:1], X),
    two_dims=call(lambda x: x[:, :, 1:3, 2:], X),
    negative_bounds=call(lambda x: x[..., -4:-1], X),
    step=call(lambda x: x[..., ::2], X),
    step_and_start=call(lambda x: x[:, :, 1::2, 1::3], X),
    nothing=call(lambda x: x[:, 2:2], X).tagged("empty"),
)
slice_forms = forms(
    "slice",
    end_past_the_size=call(lambda x: x[1:100], tensor(4, 5)),
    start_before_zero=call(lambda x: x[:, -100:3], tensor(4, 5)),
    start_after_end=call(lambda x: x[3:1], tensor(4, 5)).tagged("empty"),
    step_past_the_size=call(lambda x: x[:, 1::9], tensor(4, 5)),
    step_channels_last=call(lambda x: x[:, :, 1:, ::2], tensor(*SHAPE, channels_last=True)),
    negative_dim=call(aten("slice.Tensor"), X, -2, 1, 3),
    no_bounds=call(aten("slice.Tensor"), X, 1, None, None, 2),
    dynamic_negative_end=call(lambda x: x[:-1], tensor(dynamic("n", 3, 8), 4)),
    dynamic_end=call(lambda x, y: x[: y.shape[0]] + y, tensor(8, 4), tensor(N, 4)).about("add"),
    select_to_rank0=call(lambda x: x[-2], tensor(5)).about("select"),
)


@cases(
    op=("narrow_copy", "narrow", "slice"),
    dim=[1, -1],
    start=[1, -2],
    vary=[ax.channels_last, ONE_PIXEL, *empty(0, 2, 3)],
)
def narrow(dim: int, start: int) -> Call:
    return call(torch.narrow_copy, X, dim, start, 2)


@cases(op=("split", "split_with_sizes"), size=[2, 1, 9], dim=[1, -1], vary=[*EDGES, *MOVES])
def split(size: int, dim: int) -> Call:
    return call(torch.split, X, size, dim)


split_with_sizes = forms(
    "split_with_sizes",
    vary=[ax.channels_last, ONE_CHANNEL, ax.any_float, ax.dynamic_batch, *empty(0, 1, 2)],
    uneven=call(torch.split, X, [1, 3, 1], -1),
    with_empty_part=call(torch.split, X, [2, 0, 1], 1).tagged("empty"),
    one_part=call(torch.split, X, [4], 2),
    one_part_used=call(lambda x: x.split([1, 3], 2)[1], X),
    parts_reordered=call(lambda x: x.split([1, 1], 0)[::-1], X),
)
chunk = single("chunk", call(torch.chunk, X, 3, -1), [*NHWC, ax.shaped(2, 4)], ("chunk", "split_with_sizes"))


@cases(dim=[1, 0, -1], vary=[*EDGES, ax.any_float, ax.size1(1)])
def unbind(dim: int) -> Call:
    return call(torch.unbind, X, dim)


@cases(offset=[0, 1, -2, 9], dims=[(2, 3), (-1, 1)], vary=[*EDGES, *MOVES])
def diagonal(offset: int, dims: tuple[int, int]) -> Call | None:
    taken = call(torch.diagonal, X, offset, *dims)
    return taken if offset != 9 else taken.tagged("empty") if dims == (2, 3) else None


@cases(dim=[2, 1, -1], step=[1, 2], vary=[ax.channels_last, ONE_CHANNEL, ax.any_float, ax.int32, *empty(0, 1, 3)])
def unfold(dim: int, step: int) -> Call:
    return call(Tensor.unfold, X, dim, 2, step)


as_strided = forms(
    "as_strided",
    vary=[ax.any_float, ax.int32, ax.channels_last, ONE_CHANNEL],
    overlapping=call(torch.as_strided, X, (4, 5), (2, 1)),
    storage_offset=call(torch.as_strided, X, (3, 4), (1, 7), 5),
    zero_stride=call(torch.as_strided, X, (3, 4), (0, 2)),
    empty=call(torch.as_strided, X, (0, 4), (1, 2)).tagged("empty"),
)


@cases(diagonal=[0, 1, -1, 9], vary=[*EDGES, *MOVES, ax.shaped(5, 3), ax.nonfinite])
def tril(diagonal: int) -> Call:
    return call(torch.tril, X, diagonal)


@cases(diagonal=[0, 2, -1], vary=[*NHWC, ax.boolean])
def triu(diagonal: int) -> Call:
    return call(torch.triu, X, diagonal)


_shuffled = [ax.channels_last, *MOVES, ax.unbatched, *ax.any_empty]


@cases(factor=[2, 3, 1], vary=[*_shuffled, ONE_PIXEL, ax.shaped(2, 2, 4, 2, 3), ax.shaped(1, 4, 1, 1)])
def pixel_shuffle(factor: int) -> Call:
    return call(F.pixel_shuffle, tensor(2, 2 * factor**2, 2, 3), factor)


@cases(factor=[2, 3], vary=[*_shuffled, ONE_CHANNEL, ax.shaped(2, 2, 1, 4, 6)])
def pixel_unshuffle(factor: int) -> Call:
    return call(F.pixel_unshuffle, tensor(2, 3, 2 * factor, 3 * factor), factor)


channel_shuffle = single(
    "channel_shuffle", call(F.channel_shuffle, tensor(2, 6, 4, 5), 3), [ax.channels_last, ONE_PIXEL]
)
im2col = single("im2col", call(F.unfold, X, 2, padding=1, stride=2), NHWC)
col2im = single("col2im", call(F.fold, tensor(2, 8, 12), (4, 5), 2), [])
