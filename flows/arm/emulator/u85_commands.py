"""The commands of the Ethos-U85, by their codes. They are those of the U55, but for what is listed here."""

from etsuite.flows.arm.emulator import u55_commands as u55
from etsuite.flows.arm.emulator.u55_commands import CONVOLUTION, DEPTHWISE, DMA_START, ELEMENTWISE, POOL, Field

RESIZE, BRANCH = 0x07, 0x4100

ELEMENTWISE_KINDS = u55.ELEMENTWISE_KINDS | {
    10: "logical shift right", 11: "divide", 16: "equal", 17: "not equal", 18: "greater or equal", 19: "greater",
    33: "and", 34: "or", 35: "xor", 36: "not", 42: "and not",
}  # fmt: skip
KINDS = {
    CONVOLUTION: {0: "convolution", 1: "matrix product"},
    DEPTHWISE: {0: "depthwise convolution"},
    POOL: {
        0: "max pool", 1: "average pool", 2: "channel sum", 3: "sum pool", 4: "null pool", 5: "min pool",
        6: "argmax over columns", 7: "argmax over rows",
    },
    ELEMENTWISE: ELEMENTWISE_KINDS,
    RESIZE: {0: "bilinear resize", 2: "nearest resize"},
    DMA_START: {0: "DMA"},
}  # fmt: skip

_DROPPED = ("IFM_IB_END", "IFM2_IB_START", "AB_START", "PARALLEL_MODE", "IFM2_SCALAR")
REGISTERS = {code: name for code, name in u55.REGISTERS.items() if name not in _DROPPED} | {
    0x108: "IFM_BROADCAST", 0x12A: "RESIZE_X_SCALE_N_M1", 0x12B: "RESIZE_Y_SCALE_N_M1", 0x12C: "RESIZE_X_OFFSET",
    0x12D: "RESIZE_Y_OFFSET", 0x12E: "WEIGHT_FORMAT", 0x134: "DMA0_IDX_REGION",

    0x4025: "IFM_SCALE", 0x4026: "IFM2_SCALE", 0x4027: "OP_SCALAR",
    0x4033: "DMA0_SRC_STRIDE0", 0x4034: "DMA0_SRC_STRIDE1", 0x4035: "DMA0_DST_STRIDE0", 0x4036: "DMA0_DST_STRIDE1",
    0x4037: "DMA0_IDX", 0x4038: "DMA0_IDX_MAX", 0x4039: "DMA0_IDX_SKIP1",
    0x4092: "WEIGHT2_BASE", 0x4093: "WEIGHT2_LENGTH", 0x4094: "WEIGHT3_BASE", 0x4095: "WEIGHT3_LENGTH",
    0x4096: "RESIZE_X", 0x4097: "RESIZE_Y",
}  # fmt: skip

_KEPT = (
    "IFM sign", "IFM element size", "IFM bricks", "IFM2 sign", "IFM2 bricks", "OFM sign", "OFM bricks", "one scale",
    "upscale", "traversal", "column dilation", "row dilation", "kernel split", "DMA0_DST on chip",
)  # fmt: skip
_FLAG = {0: False, 1: True}
_PRECISIONS = {0: 1, 1: 2, 2: 4, 3: 8}
_STORAGES = {0: "memory", 2: "chain", 3: "none"}
_BROADCASTS = {**{mode: (bool(mode & 1), bool(mode & 2), bool(mode & 4)) for mode in range(8)}, 8: "constant"}
_ROUNDINGS = {0: "double", 1: "natural", 2: "double upward", 3: "symmetric", 4: "truncate", 5: "floor"}
_FIRST_ROUNDINGS = {lower: 31 - lower for lower in range(31)}
_AXES = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
# The types that a table takes and gives.
_TABLES = {1: ("u1", "u1"), 4: ("i1", "i1"), 5: ("i1", "i2"), 7: ("i1", "i4"), 8: ("i2", "i2"), 9: ("i2", "i4")}
# In a command with a payload, the parameter starts at bit 32.
FIELDS: dict[str, Field] = {name: u55.FIELDS[name] for name in _KEPT} | {
    "IFM storage": ("IFM_PRECISION", 14, 2, _STORAGES),
    "IFM broadcast": ("IFM_BROADCAST", 0, 4, _BROADCASTS),
    "IFM first rounding": ("IFM_SCALE", 38, 5, _FIRST_ROUNDINGS),
    "IFM rounding": ("IFM_SCALE", 45, 1, _ROUNDINGS),
    "IFM2 element size": ("IFM2_PRECISION", 2, 2, _PRECISIONS),
    "IFM2 storage": ("IFM2_PRECISION", 14, 2, _STORAGES),
    "IFM2 broadcast": ("IFM2_BROADCAST", 0, 4, _BROADCASTS),
    "IFM2 first rounding": ("IFM2_SCALE", 38, 5, _FIRST_ROUNDINGS),
    "IFM2 rounding": ("IFM2_SCALE", 45, 1, _ROUNDINGS),
    "OFM element size": ("OFM_PRECISION", 1, 2, _PRECISIONS),
    "reversed axis": ("OFM_PRECISION", 9, 2, {0: None, 1: 0, 2: 1, 3: 2}),
    "axes": ("OFM_PRECISION", 11, 3, _AXES),
    "OFM storage": ("OFM_PRECISION", 14, 2, _STORAGES),
    "OFM first rounding": ("OFM_SCALE", 38, 5, _FIRST_ROUNDINGS),
    "OFM rounding": ("OFM_SCALE", 45, 3, _ROUNDINGS),
    "accumulator": ("ACC_FORMAT", 0, 2, {0: 32, 1: 48}),
    "accumulators' start": ("ACC_FORMAT", 4, 2, {0: "zero", 1: "kept", 2: "IFM2"}),
    "no output": ("ACC_FORMAT", 6, 1, _FLAG),
    "microblock": ("ACC_FORMAT", 8, 3, {0: (1, 1), 1: (1, 2), 2: (1, 4), 3: (2, 2), 4: (2, 4), 5: (4, 4)}),
    "function": ("ACTIVATION", 0, 5, {0: None, **_TABLES, 10: "tanh", 11: "sigmoid"}),
    "table": ("ACTIVATION", 5, 3, {number: number for number in range(8)}),
    "clamps": ("ACTIVATION", 12, 1, {0: True, 1: False}),
    "fast weights": ("WEIGHT_FORMAT", 0, 1, _FLAG),
    "sparse weights": ("WEIGHT_FORMAT", 4, 1, _FLAG),
    "DMA0_SRC on chip": ("DMA0_SRC_REGION", 8, 1, {0: False}),
    "DMA dimensions": ("DMA0_SRC_REGION", 9, 2, {0: 1, 1: 2, 2: 3}),
    "DMA0_SRC indexed": ("DMA0_SRC_REGION", 11, 1, _FLAG),
    "DMA0_DST indexed": ("DMA0_DST_REGION", 11, 1, _FLAG),
}
