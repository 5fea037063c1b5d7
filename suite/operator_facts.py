"""What etsuite knows about each operator. It imports no torch, so that reports can read it too.

Each operator has one row in the table, under its short name. A row gives two independent things:

- Facts, from which the oracle derives its bounds. Editing one can change verdicts.
- A family, which only the catalogue's patterns and the fuzzer read. Editing one changes no verdict.

An operator without a row has no facts. A few groups go by a part of the name instead, and follow the table.
"""

import enum
import functools
from typing import NamedTuple


class Fact(enum.Flag):
    """Something that is true of an operator. Join several with `|`."""

    NONE = 0

    # In floats.
    APPROXIMATED = enum.auto()  # a backend may miss even a round result, such as 1 for tanh(20)
    CANCELS = enum.auto()  # terms can cancel, so its error is that of its inputs, however small the result
    STEP = enum.auto()  # its result jumps as a float input changes

    # In integers. A backend may approximate an operator that is neither EXACT nor a TABLE.
    EXACT = enum.auto()  # a kernel has the exact result before it rounds
    TABLE = enum.auto()  # at 8 bits a table holds the exact result for every input; at 16 it interpolates
    SUM = enum.auto()  # a backend may stay in wide integers between two of these
    CLAMP = enum.auto()  # a backend may fuse it into the operator before, and round only once

    # Long sums, by where the number of terms is found.
    MATMUL = enum.auto()  # the last size of the first operand
    BIASED_MATMUL = enum.auto()  # the last size of the second operand
    CONVOLUTION = enum.auto()  # the size of one filter

    WEIGHS = enum.auto()  # given weights, it is one of the layers by which a model's depth is counted

    # For finding the parts of an output.
    JOINS = enum.auto()  # it puts several tensors into one
    MOVES = enum.auto()  # it only moves or picks the elements of its first operand
    CASTS = enum.auto()  # it only changes the dtype

    # For outputs where ties allow several answers.
    GIVES_INDICES = enum.auto()
    GIVES_VALUES_AND_INDICES = enum.auto()
    PICKS_EACH_ONCE = enum.auto()  # no index may come twice
    KEEPS_INDICES = enum.auto()  # indices that pass through it are still those indices


class Operator(NamedTuple):
    """One row of the table."""

    facts: Fact = Fact.NONE
    family: str = ""  # backends handle a family alike, so one fault shows with any member. In a pattern: `@clamp`
    pooled_dims: int = 0  # its indices count through this many last dimensions, taken as one


_TABLE = {
    # Layers and matrix products
    "conv1d conv2d conv3d": Operator(Fact.EXACT | Fact.CONVOLUTION | Fact.WEIGHS, family="layer"),
    "conv_transpose1d conv_transpose2d convolution": Operator(Fact.EXACT | Fact.WEIGHS, family="layer"),
    "linear": Operator(Fact.EXACT | Fact.CANCELS | Fact.MATMUL | Fact.WEIGHS, family="layer"),
    "matmul mm bmm": Operator(Fact.EXACT | Fact.CANCELS | Fact.MATMUL | Fact.WEIGHS),
    "addmm": Operator(Fact.EXACT | Fact.CANCELS | Fact.BIASED_MATMUL | Fact.WEIGHS),
    "baddbmm": Operator(Fact.BIASED_MATMUL),
    # Clamps and arithmetic
    "relu relu6 hardtanh clamp": Operator(Fact.EXACT | Fact.CLAMP, family="clamp"),
    "add sub": Operator(Fact.EXACT | Fact.SUM | Fact.CANCELS, family="arithmetic"),
    "rsub": Operator(Fact.EXACT | Fact.SUM | Fact.CANCELS),
    "mul": Operator(Fact.EXACT, family="arithmetic"),
    "div maximum minimum": Operator(family="arithmetic"),
    # Functions of one element
    "sigmoid tanh gelu silu hardswish hardsigmoid elu": Operator(Fact.APPROXIMATED | Fact.TABLE, family="activation"),
    "sqrt rsqrt log reciprocal": Operator(Fact.APPROXIMATED | Fact.TABLE, family="activation"),
    "exp erf pow": Operator(Fact.APPROXIMATED | Fact.TABLE),
    "exp2 expm1 erfc log2 log10 sin cos": Operator(Fact.APPROXIMATED),
    "abs neg": Operator(Fact.EXACT, family="activation"),
    "leaky_relu": Operator(family="activation"),
    "floor ceil round trunc frac sign sgn": Operator(Fact.STEP),
    "remainder fmod floor_divide heaviside threshold hardshrink": Operator(Fact.STEP),
    # Pooling and reductions
    "max_pool1d max_pool2d": Operator(Fact.EXACT, family="max_pool"),
    "avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d": Operator(Fact.EXACT, family="avg_pool"),
    "sum mean": Operator(Fact.EXACT | Fact.CANCELS),
    "cumsum": Operator(Fact.CANCELS),
    "amax amin": Operator(Fact.EXACT),
    "softmax": Operator(Fact.APPROXIMATED, family="softmax"),
    "log_softmax": Operator(family="softmax"),
    # Operators that give indices
    "argmax argmin": Operator(Fact.GIVES_INDICES),
    "argsort": Operator(Fact.GIVES_INDICES | Fact.PICKS_EACH_ONCE),
    "topk sort": Operator(Fact.GIVES_VALUES_AND_INDICES | Fact.PICKS_EACH_ONCE),
    "max min kthvalue median mode cummax cummin": Operator(Fact.GIVES_VALUES_AND_INDICES),
    "max_pool1d_with_indices adaptive_max_pool1d": Operator(Fact.GIVES_VALUES_AND_INDICES, pooled_dims=1),
    "max_pool2d_with_indices adaptive_max_pool2d": Operator(Fact.GIVES_VALUES_AND_INDICES, pooled_dims=2),
    "max_pool3d_with_indices adaptive_max_pool3d": Operator(Fact.GIVES_VALUES_AND_INDICES, pooled_dims=3),
    # Joining, splitting and moving
    "cat stack": Operator(Fact.EXACT | Fact.JOINS, family="join"),
    "concat concatenate hstack vstack dstack column_stack": Operator(Fact.JOINS),
    "slice select chunk split split_with_sizes": Operator(Fact.EXACT | Fact.MOVES, family="part"),
    "narrow unbind index index_select": Operator(Fact.MOVES),
    "permute transpose reshape view flatten": Operator(Fact.EXACT | Fact.MOVES, family="move"),
    "squeeze unsqueeze expand dropout": Operator(Fact.EXACT | Fact.MOVES, family="move"),
    "clone": Operator(Fact.EXACT | Fact.MOVES | Fact.KEEPS_INDICES, family="move"),
    "repeat flip": Operator(Fact.EXACT | Fact.MOVES),
    "unflatten view_as reshape_as t mt movedim swapaxes roll pixel_shuffle alias": Operator(Fact.MOVES),
    "contiguous detach": Operator(Fact.MOVES | Fact.KEEPS_INDICES),
    "pad where unsafe_view upsample_nearest2d": Operator(Fact.EXACT),
    # Casts
    "to to_copy": Operator(Fact.CASTS | Fact.KEEPS_INDICES),
    "type_as": Operator(Fact.CASTS),
}

# Operators that run other graphs, by their short names.
CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan")

# Groups that go by the start of a full name, such as `aten.relu6.default`.
BOOKKEEPING = ("aten._assert", "aten.sym_", "aten.detach", "aten.lift_fresh", "executorch_prim.")  # compute nothing
FUSED_BY_QUANTIZERS = ("aten.relu", "aten.hardtanh", "aten.clamp", "aten.batch_norm")  # no rounding comes before them

# Groups that go by any part of a full name.
QUANTIZE, DEQUANTIZE, CHOOSE_SCALE = ".quantize_", ".dequantize_", ".choose_qparams"
READS_ONLY_SHAPES = ("_like", "new_zeros", "new_full", "new_ones", "sym_size", "sym_numel", "aten.fill", "aten.zero")
# Passes add and remove these in numbers. So `explain` shows any other operator first.
PLUMBING = ("permute", "view", "transpose", "reshape", "clone", "getitem", "to_copy", "to_dim_order_copy", "alloc")

# The namespaces and Python packages whose operators mean the same to every backend.
STANDARD_NAMESPACES = (
    "aten", "prims", "quantized_decomposed", "dim_order_ops", "executorch_prim", "EDGE_DO_NOT_DECOMP",
    "torch", "torchao", "executorch", "_operator", "math", "builtins",
)  # fmt: skip


def _by_name(table: dict[str, Operator]) -> dict[str, Operator]:
    """Return the table with one key for each operator."""
    operators = {}
    for names, row in table.items():
        for name in names.split():
            if name in operators:
                raise ValueError(f"{name} has two rows in the table of operators")
            operators[name] = row
    return operators


OPERATORS = _by_name(_TABLE)


@functools.cache
def short_op(name: str) -> str:
    """Return the name that people use for an operator: `aten._softmax.default` and `Softmax` are both `softmax`."""
    parts = name.strip().lower().replace("::", ".").removeprefix("torch.ops.").split(".")
    has_namespace = len(parts) > 2 or (len(parts) == 2 and parts[0] in ("aten", "torch"))
    return parts[1 if has_namespace else 0].strip("_")


def operator_named(short_name: str) -> Operator:
    """Return an operator's row, which is empty if the table lacks it."""
    return OPERATORS.get(short_name, Operator())


def is_quantization(full_name: str) -> bool:
    """Return whether an operator quantizes, dequantizes or chooses a scale."""
    return QUANTIZE in full_name or DEQUANTIZE in full_name or CHOOSE_SCALE in full_name
