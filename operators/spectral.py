"""Fourier transforms, with real inputs and outputs."""

import torch

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import tensor
from etsuite.operators._declare import NHWC, cases, single


@cases(
    op=("fft_rfft", "fft_r2c", "view_as_real"),
    dim=[-1, 1],
    n=[None, 7],
    norm=[None, "ortho", "forward"],
    pairs=False,
    vary=[*NHWC, ax.float64],
)
def rfft(dim: int, n: int | None, norm: str | None) -> Call:
    return call(lambda x, *args: torch.view_as_real(torch.fft.rfft(x, *args)), tensor(2, 3, 4, 8), n, dim, norm)


@cases(op=("fft_irfft", "fft_c2r", "fft_r2c"), n=[8, 7], norm=[None, "ortho"])
def irfft(n: int, norm: str | None) -> Call:
    return call(lambda x, n, norm: torch.fft.irfft(torch.fft.rfft(x), n, norm=norm), tensor(3, n), n, norm)


rfft2 = single(
    "rfft2", call(lambda x: torch.view_as_real(torch.fft.rfft2(x)), tensor(2, 4, 6)), [], ("fft_rfft2", "fft_r2c")
)
conj = single(
    "conj_physical",
    call(lambda x: torch.view_as_real(torch.conj_physical(torch.fft.rfft(x))), tensor(3, 8)),
    [],
    ("conj_physical", "fft_r2c"),
)
