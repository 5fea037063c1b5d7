"""The commands of the Ethos-U55 and U65, by their codes.

A command is a word: 16 bits of code, and 16 of parameter. A code with the bit LONG is followed by a word of payload.
"""

from collections.abc import Mapping
from typing import Any

LONG = 0x4000

STOP, INTERRUPT, CONVOLUTION, DEPTHWISE, POOL, ELEMENTWISE = 0x00, 0x01, 0x02, 0x03, 0x05, 0x06
DMA_START, DMA_WAIT, KERNEL_WAIT, COUNTER_MASK = 0x10, 0x11, 0x12, 0x13

ELEMENTWISE_KINDS = {
    0: "multiply", 1: "add", 2: "subtract", 3: "minimum", 4: "maximum", 5: "leaky relu", 6: "absolute value",
    7: "count leading zeros", 8: "shift right", 9: "shift left",
}  # fmt: skip
# The commands that start an operation, with its kind for each parameter.
KINDS = {
    CONVOLUTION: {0: "convolution"},
    DEPTHWISE: {0: "depthwise convolution"},
    POOL: {0: "max pool", 1: "average pool", 2: "channel sum"},
    ELEMENTWISE: ELEMENTWISE_KINDS,
    DMA_START: {0: "DMA"},
}

# The commands that set a register, with the names that Vela's listing shows. IFM and IFM2 are the input feature maps,
# and OFM is the output. A name that ends in M1 holds its value minus one.
REGISTERS = {
    0x100: "IFM_PAD_TOP", 0x101: "IFM_PAD_LEFT", 0x102: "IFM_PAD_RIGHT", 0x103: "IFM_PAD_BOTTOM",
    0x104: "IFM_DEPTH_M1", 0x105: "IFM_PRECISION", 0x107: "IFM_UPSCALE", 0x109: "IFM_ZERO_POINT",
    0x10A: "IFM_WIDTH0_M1", 0x10B: "IFM_HEIGHT0_M1", 0x10C: "IFM_HEIGHT1_M1", 0x10D: "IFM_IB_END", 0x10F: "IFM_REGION",
    0x111: "OFM_WIDTH_M1", 0x112: "OFM_HEIGHT_M1", 0x113: "OFM_DEPTH_M1", 0x114: "OFM_PRECISION",
    0x115: "OFM_BLK_WIDTH_M1", 0x116: "OFM_BLK_HEIGHT_M1", 0x117: "OFM_BLK_DEPTH_M1", 0x118: "OFM_ZERO_POINT",
    0x11A: "OFM_WIDTH0_M1", 0x11B: "OFM_HEIGHT0_M1", 0x11C: "OFM_HEIGHT1_M1", 0x11F: "OFM_REGION",
    0x120: "KERNEL_WIDTH_M1", 0x121: "KERNEL_HEIGHT_M1", 0x122: "KERNEL_STRIDE", 0x123: "PARALLEL_MODE",
    0x124: "ACC_FORMAT", 0x125: "ACTIVATION", 0x126: "ACTIVATION_MIN", 0x127: "ACTIVATION_MAX",
    0x128: "WEIGHT_REGION", 0x129: "SCALE_REGION", 0x12D: "AB_START", 0x12F: "BLOCKDEP",
    0x130: "DMA0_SRC_REGION", 0x131: "DMA0_DST_REGION", 0x132: "DMA0_SIZE0", 0x133: "DMA0_SIZE1",
    0x180: "IFM2_BROADCAST", 0x181: "IFM2_SCALAR", 0x185: "IFM2_PRECISION", 0x189: "IFM2_ZERO_POINT",
    0x18A: "IFM2_WIDTH0_M1", 0x18B: "IFM2_HEIGHT0_M1", 0x18C: "IFM2_HEIGHT1_M1", 0x18D: "IFM2_IB_START",
    0x18F: "IFM2_REGION",

    0x4000: "IFM_BASE0", 0x4001: "IFM_BASE1", 0x4002: "IFM_BASE2", 0x4003: "IFM_BASE3",
    0x4004: "IFM_STRIDE_X", 0x4005: "IFM_STRIDE_Y", 0x4006: "IFM_STRIDE_C",
    0x4010: "OFM_BASE0", 0x4011: "OFM_BASE1", 0x4012: "OFM_BASE2", 0x4013: "OFM_BASE3",
    0x4014: "OFM_STRIDE_X", 0x4015: "OFM_STRIDE_Y", 0x4016: "OFM_STRIDE_C",
    0x4020: "WEIGHT_BASE", 0x4021: "WEIGHT_LENGTH", 0x4022: "SCALE_BASE", 0x4023: "SCALE_LENGTH",
    0x4024: "OFM_SCALE", 0x4025: "OPA_SCALE", 0x4026: "OPB_SCALE",
    0x4030: "DMA0_SRC", 0x4031: "DMA0_DST", 0x4032: "DMA0_LEN", 0x4033: "DMA0_SKIP0", 0x4034: "DMA0_SKIP1",
    0x4080: "IFM2_BASE0", 0x4081: "IFM2_BASE1", 0x4082: "IFM2_BASE2", 0x4083: "IFM2_BASE3",
    0x4084: "IFM2_STRIDE_X", 0x4085: "IFM2_STRIDE_Y", 0x4086: "IFM2_STRIDE_C",
    0x4090: "WEIGHT1_BASE", 0x4091: "WEIGHT1_LENGTH", 0x4092: "SCALE1_BASE", 0x4093: "SCALE1_LENGTH",
}  # fmt: skip

# The fields of the registers that have several: the register, the first bit, the number of bits, and what each value
# means. A value that is not listed is not modelled.
Field = tuple[str, int, int, Mapping[int, Any]]
_PRECISIONS = {0: 1, 1: 2, 2: 4}
_SIGNS = {0: "u", 1: "i"}
_ROUNDINGS = {0: "double", 1: "truncate", 2: "natural"}
_FLAG = {0: False, 1: True}
_DIMENSIONS = {0: 1, 1: 2, 2: 3}
FIELDS: dict[str, Field] = {
    "IFM sign": ("IFM_PRECISION", 0, 1, _SIGNS),
    "IFM element size": ("IFM_PRECISION", 2, 2, _PRECISIONS),
    "IFM bricks": ("IFM_PRECISION", 6, 2, _FLAG),
    "finely scaled operand": ("IFM_PRECISION", 8, 2, {0: None, 1: 0, 2: 1}),
    "IFM rounding": ("IFM_PRECISION", 14, 2, _ROUNDINGS),
    "upscale": ("IFM_UPSCALE", 0, 16, {0: "none", 1: "nearest", 2: "zeros"}),
    "IFM2 sign": ("IFM2_PRECISION", 0, 1, _SIGNS),
    "IFM2 element size": ("IFM2_PRECISION", 2, 2, _PRECISIONS),
    "IFM2 bricks": ("IFM2_PRECISION", 6, 2, _FLAG),
    "broadcast rows": ("IFM2_BROADCAST", 0, 1, _FLAG),
    "broadcast columns": ("IFM2_BROADCAST", 1, 1, _FLAG),
    "broadcast channels": ("IFM2_BROADCAST", 2, 1, _FLAG),
    "IFM2 comes first": ("IFM2_BROADCAST", 6, 1, _FLAG),
    "IFM2 is a constant": ("IFM2_BROADCAST", 7, 1, _FLAG),
    "OFM sign": ("OFM_PRECISION", 0, 1, _SIGNS),
    "OFM element size": ("OFM_PRECISION", 1, 2, _PRECISIONS),
    "OFM bricks": ("OFM_PRECISION", 6, 2, _FLAG),
    "one scale": ("OFM_PRECISION", 8, 1, _FLAG),
    "OFM rounding": ("OFM_PRECISION", 14, 2, _ROUNDINGS),
    "traversal": ("KERNEL_STRIDE", 2, 1, {0: "depth first", 1: "kernel first"}),
    "column dilation": ("KERNEL_STRIDE", 3, 1, {0: 1, 1: 2}),
    "row dilation": ("KERNEL_STRIDE", 4, 1, {0: 1, 1: 2}),
    "kernel split": ("KERNEL_STRIDE", 5, 1, {0: 8}),
    "cores": ("PARALLEL_MODE", 0, 16, {0: 1, 1: 2}),
    "accumulator": ("ACC_FORMAT", 0, 16, {0: 32, 1: 40}),
    "function": ("ACTIVATION", 0, 5, {0: None, 3: "tanh", 4: "sigmoid", **{16 + slot: slot for slot in range(8)}}),
    "clip range": ("ACTIVATION", 12, 4, {0: None, 2: "u1", 3: "i1", 5: "i2"}),
    "DMA0_SRC on chip": ("DMA0_SRC_REGION", 8, 1, _FLAG),
    "DMA0_SRC dimensions": ("DMA0_SRC_REGION", 9, 2, {0: 1}),
    "DMA0_DST on chip": ("DMA0_DST_REGION", 8, 1, _FLAG),
    "DMA0_DST dimensions": ("DMA0_DST_REGION", 9, 2, _DIMENSIONS),
}
