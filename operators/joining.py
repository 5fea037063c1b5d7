"""Operators that make a larger tensor: concatenation and padding."""

import math

import torch
import torch.nn.functional as F

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.case import Cases
from etsuite.cases.operands import constant, dynamic, tensor
from etsuite.cases.values import between, large_int, positive
from etsuite.operators._aten import aten
from etsuite.operators._declare import LARGE_INT32, MOVES, NHWC, ONE_CHANNEL, SHAPE, THIN, cases, empty, forms

X = tensor(*SHAPE)
_layouts = [ax.first_channels_last, ax.second_channels_last]


@cases(
    dim=[1, 0, -1, -2],
    count=[2, 1, 4, 6],  # some backends have a kernel for each count up to five
    pairs=False,
    cross=[ax.channels_last],
    vary=[
        *(*MOVES, *_layouts, *ax.any_empty, ax.rank7, ax.shaped(4, 5), ax.last_constant),
        *(*THIN, ax.mixed(torch.int32, torch.float32), ax.mixed(torch.float16, torch.float32)),
        LARGE_INT32,
    ],
)
def cat(dim: int, count: int) -> Call:
    return call(torch.cat, [tensor(*SHAPE) for _ in range(count)], dim)


cat_forms = forms(
    "cat",
    default_dim=call(torch.cat, [tensor(3), tensor(4)]),
    uneven=call(torch.cat, [tensor(2, 1, 5), tensor(2, 4, 5), tensor(2, 2, 5)], 1),
    eleven=call(torch.cat, [tensor(2, 1 + n % 3) for n in range(11)], -1),
    same_tensor=call(torch.cat, [X, X], 1),
    unlike_ranges=call(torch.cat, [tensor(4, 5, values=positive), tensor(4, 5, values=between(-30, 10))], 1),
    wider_range_first=call(torch.cat, [tensor(4, 5, values=between(-30, 10)), tensor(4, 5, values=positive)], 0),
    one_empty=call(torch.cat, [X, tensor(2, 0, 4, 5), tensor(2, 1, 4, 5)], 1),
    first_empty=call(torch.cat, [tensor(0, 5), tensor(4, 5)], 0),
    rank1_empty=call(torch.cat, [tensor(0), tensor(4, 5)], -1),
    empty_constant=call(torch.cat, [constant(2, 0, 5), tensor(2, 3, 5)], 1),
    all_empty=call(torch.cat, [tensor(2, 0), tensor(2, 0)], 1),
    dynamic_joined_dim=call(torch.cat, [tensor(2, dynamic("n", 1, 7), 3), tensor(2, dynamic("m", 2, 5), 3)], 1),
)


@cases(
    dim=[1, 0, -1, 3],
    vary=[
        *MOVES,
        *NHWC,
        ax.first_channels_last,
        *ax.any_empty,
        ax.shaped(3, 4, 5),
        ax.mixed(torch.int32, torch.float32),
    ],
)
def stack(dim: int) -> Call:
    return call(torch.stack, [tensor(*SHAPE), tensor(*SHAPE), tensor(*SHAPE)], dim)


stack_forms = forms("stack", rank0=call(torch.stack, [tensor(), tensor(), tensor()]), one=call(torch.stack, [X], 2))


@cases(
    op=("constant_pad_nd", "pad"),
    pad=[(1, 2, 2, 0), (0, 0, 0, 0, 1, 2), (1, 0, 0, 1, 1, 0, 0, 1), (-1, 2, 1, -2), (0, 0)],
    value=[0.0, 1.5],
    cross=[ax.channels_last],
    vary=[*MOVES, *THIN, ax.dynamic_dim(3), *empty(0, 1), ax.shaped(4, 5), ax.shaped(2, 2, 3, 2, 3), ax.rank7],
)
def pad_constant(pad: tuple[int, ...], value: float) -> Call:
    return call(F.pad, X, pad, value=value)


pad_values = forms(
    "pad_constant",
    ("constant_pad_nd", "pad"),
    outside_range=call(F.pad, tensor(4, 5), (1, 1), value=-12.0),
    zero_outside_range=call(F.pad, tensor(4, 5, values=between(2, 4)), (1, 1)),
    minus_inf=call(F.pad, tensor(4, 5), (1, 1), value=-math.inf).tagged("nonfinite"),
    float16_value=call(F.pad, tensor(4, 5, dtype=torch.float16), (1, 1), value=1.5),
    int32_value=call(F.pad, tensor(4, 5, dtype=torch.int32), (1, 1), value=-3),
    large_int=call(F.pad, tensor(4, 5, dtype=torch.int32, values=large_int), (1, 1), value=2**24 + 1),
    from_empty=call(F.pad, tensor(3, 0), (1, 2), value=1.5),
    rank1=call(F.pad, tensor(5), (3, 0), value=1.5),
)


def _pad(mode: str, op: str, rank: int) -> Cases:
    shape = (2, 3, *(3, 4, 5)[-rank:])
    pads = {"uneven": (1, 2, 2, 0, 1, 1), "widest": (4, 4, 3, 3, 2, 2), "cropping": (-1, 2, 1, -1, 0, 1)}
    vary = [ax.unbatched, ax.empty(0), (ax.float16, ax.int32, ax.float64, ax.dynamic_batch)]
    layout = {1: [], 2: [ax.channels_last, ONE_CHANNEL], 3: [ax.unbatched & ax.channels_last]}[rank]

    @cases(name=f"{op}{rank}d", op=(f"{op}{rank}d", "pad"), pad=pads, vary=[*vary, *layout])
    def declared(pad: tuple[int, ...]) -> Call:
        if pad == pads["widest"]:  # F.pad exports as aten.pad, so one form calls the operator itself
            return call(lambda x, *sizes: aten(f"{op}{rank}d")(x, sizes), tensor(*shape), *pad[: 2 * rank])
        return call(F.pad, tensor(*shape), pad[: 2 * rank], mode)

    return declared


reflect1d, reflect2d, reflect3d = (_pad("reflect", "reflection_pad", rank) for rank in (1, 2, 3))
replicate1d, replicate2d, replicate3d = (_pad("replicate", "replication_pad", rank) for rank in (1, 2, 3))
circular = forms(
    "pad_circular",
    "pad",
    vary=[ax.channels_last, ONE_CHANNEL],
    rank4=call(F.pad, X, (1, 2, 2, 0), "circular"),
    rank3=call(F.pad, tensor(2, 3, 5), (2, 1), "circular"),
)
