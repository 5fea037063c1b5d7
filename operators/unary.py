"""Elementwise mathematics of one tensor."""

import torch

from etsuite.cases import axes as ax
from etsuite.cases.calls import call
from etsuite.cases.declare import Vary
from etsuite.cases.operands import tensor
from etsuite.cases.values import between, nonzero, positive, unit, wide
from etsuite.operators._declare import ELEMENTWISE, LARGE_INT32, LARGE_INT64, ONE_CHANNEL, SHAPE, single, unary

far = ax.drawn("far", between(-20, 20))  # beyond the range of a polynomial or a table
small = ax.drawn("small", between(-1e-3, 1e-3))  # where exp(x) - 1 and log(1 + x) cancel
halves = ax.drawn("halves", between(-8, 8, step=0.5, tags=("ties",)))
off_integers = between(-8.75, 8.75, step=0.5)
huge = ax.drawn("huge", between(-6e9, 6e9))  # beyond int32, so rounding by a cast fails

abs_ = unary(torch.abs, common=True, also=[LARGE_INT32, ax.rank0 & ax.int32])
neg = unary(torch.neg, also=[LARGE_INT64, ax.uint8])
sign = unary(torch.sign, values=nonzero, also=[ax.with_zeros, ax.boolean, LARGE_INT32])
square = unary(torch.square, op=("square", "pow"))
reciprocal = unary(torch.reciprocal, values=nonzero)
sqrt = unary(torch.sqrt, common=True, values=positive, also=[ax.with_zeros])
rsqrt = unary(torch.rsqrt, values=positive)

exp = unary(torch.exp, common=True, ints=False, also=[ax.boolean, ax.uint8])
expm1 = unary(torch.expm1, also=[small])
log = unary(torch.log, common=True, values=positive)
log2 = unary(torch.log2, values=positive)
log10 = unary(torch.log10, values=positive)
log1p = unary(torch.log1p, values=between(-0.5, 3), also=[small])
logit = unary(torch.logit, values=between(0.05, 0.95), ints=False, eps=[None, 0.2])
erf = unary(torch.erf, also=[far])

sin = unary(torch.sin, also=[far])
cos = unary(torch.cos, also=[far])
tan = unary(torch.tan, values=between(-1.2, 1.2))
asin = unary(torch.asin, values=unit, also=[ax.planted("ends", -1, 1)])
acos = unary(torch.acos, values=unit, also=[ax.planted("ends", -1, 1)])
atan = unary(torch.atan, also=[far])
sinh = unary(torch.sinh, also=[small])
cosh = unary(torch.cosh)
asinh = unary(torch.asinh, also=[ax.drawn("far", between(-3000, 3000, gap=100))])
acosh = unary(torch.acosh, values=between(1.25, 6))
atanh = unary(torch.atanh, values=unit, ints=False)

floor = unary(torch.floor, common=True, values=off_integers, also=[halves, huge, LARGE_INT32])
ceil = unary(torch.ceil, values=off_integers, also=[halves, huge, LARGE_INT32])
trunc = unary(torch.trunc, values=off_integers, also=[halves, LARGE_INT32])
round_ = unary(torch.round, values=off_integers, also=[halves, huge, LARGE_INT32])
frac = single("frac", call(torch.frac, tensor(*SHAPE, values=off_integers)), ELEMENTWISE)

_special = between(-2, 3, planted=(float("nan"), float("inf"), -float("inf")), tags=("nonfinite",))
_tested: Vary = [ax.channels_last, ONE_CHANNEL, ax.empty(1), ax.float16, ax.other_float, ax.long]
isnan = single("isnan", call(torch.isnan, tensor(*SHAPE, values=_special)), _tested)
isinf = single("isinf", call(torch.isinf, tensor(*SHAPE, values=_special)), _tested)
isfinite = single("isfinite", call(torch.isfinite, tensor(*SHAPE, values=_special)), [ax.channels_last, ONE_CHANNEL])
nan_to_num = single("nan_to_num", call(torch.nan_to_num, tensor(*SHAPE, values=_special), 0.5, 4.0, -3.0), ELEMENTWISE)
exp2 = single("exp2", call(torch.exp2, tensor(*SHAPE)), ELEMENTWISE)
deg2rad = single("deg2rad", call(torch.deg2rad, tensor(*SHAPE, values=wide)), ELEMENTWISE)
