"""What the emulator's U85 has beyond the U55, on streams that are written by hand."""

import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etsuite.flows.arm.emulator import u55_commands, u85_commands
from etsuite.flows.arm.emulator.arithmetic import rescale
from etsuite.flows.arm.emulator.blob import Blob, Port, Target
from etsuite.flows.arm.emulator.compression import unpack_fast
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import SCRATCH, WEIGHTS
from etsuite.flows.arm.emulator.npu import Npu
from etsuite.flows.arm.emulator.operations import U85WeightOrder
from etsuite.flows.arm.emulator.u85_weights import read_weights

CODES = {name: code for code, name in u85_commands.REGISTERS.items()}
STARTS = {kind: (code, number) for code, kinds in u85_commands.KINDS.items() for number, kind in kinds.items()}
SHAPE = (1, 2, 4)  # of every tensor here, unless a test says otherwise
INPUT, MIDDLE, OUTPUT = (SCRATCH, 0), (SCRATCH, 8), (SCRATCH, 16)
CHAIN = "chain"
VALUES = [-7, -3, 0, 1, 5, 2, 100, 5]
KEEP, NO_OUTPUT = 1 << 4, 1 << 6  # in ACC_FORMAT


def command(code, parameter=0, payload=0):
    return struct.pack("<HH", code, parameter) + (struct.pack("<I", payload) if code & u55_commands.LONG else b"")


def registers(**values):
    def one(code, value):
        return command(code, value >> 32, value % 2**32) if code & u55_commands.LONG else command(code, value % 2**16)

    return b"".join(one(CODES[name], value) for name, value in values.items())


def feature_map(prefix, place, shape=SHAPE):
    """`place` is a region with an address, or CHAIN."""
    precision = 0x101 if prefix == "OFM" else 1
    fields = {"PRECISION": precision | 2 << 14, "REGION": 0}
    if place != CHAIN:
        fields = {"PRECISION": precision, "REGION": place[0], "BASE0": place[1], "STRIDE_X": shape[2]}
        fields |= {"STRIDE_Y": shape[1] * shape[2], "WIDTH0_M1": 99, "HEIGHT0_M1": 99}
    return registers(**{f"{prefix}_{name}": value for name, value in (fields | {"ZERO_POINT": 0}).items()})


def kernel(kind, source, target, other=0, shape=SHAPE, **more):
    """`other` is a place, or a constant."""
    is_constant = isinstance(other, int)
    stream = feature_map("IFM", source) + feature_map("IFM2", INPUT if is_constant else other)
    stream += feature_map("OFM", target, shape)
    values = {f"OFM_{axis}_M1": size - 1 for axis, size in zip(("HEIGHT", "WIDTH", "DEPTH"), shape, strict=True)}
    values |= {"OFM_BLK_HEIGHT_M1": 0, "OFM_BLK_WIDTH_M1": 1, "OFM_BLK_DEPTH_M1": 15, "IFM_DEPTH_M1": SHAPE[2] - 1}
    values |= {"IFM2_BROADCAST": 8 * is_constant, "OP_SCALAR": other % 2**32 if is_constant else 0}
    values |= {"OFM_SCALE": 1, "IFM_SCALE": 1, "IFM2_SCALE": 1, "ACTIVATION_MIN": -128, "ACTIVATION_MAX": 127}
    zeros = ["IFM_BROADCAST", "IFM_UPSCALE", "ACC_FORMAT", "BLOCKDEP", "ACTIVATION", "KERNEL_STRIDE"]
    zeros += ["KERNEL_HEIGHT_M1", "KERNEL_WIDTH_M1", "IFM_PAD_TOP", "IFM_PAD_LEFT", "IFM_PAD_BOTTOM", "IFM_PAD_RIGHT"]
    return stream + registers(**dict.fromkeys(zeros, 0) | values | more) + command(*STARTS[kind])


def dma(source, target, **more):
    ends = {"DMA0_SRC_REGION": source[0], "DMA0_SRC": source[1], "DMA0_DST_REGION": target[0], "DMA0_DST": target[1]}
    return registers(**ends | {"DMA0_LEN": 8} | more) + command(*STARTS["DMA"])


def indexed_dma(end):
    """It moves four rows of two bytes, with the indices in the weights."""
    regions = {"DMA0_SRC_REGION": SCRATCH | 1 << 9, "DMA0_DST_REGION": SCRATCH}
    regions[f"DMA0_{end}_REGION"] |= 1 << 11
    rows = {"DMA0_LEN": 2, "DMA0_SIZE0": 4, "DMA0_SRC_STRIDE0": 2, "DMA0_DST_STRIDE0": 2}
    return dma(INPUT, OUTPUT, **regions, **rows, DMA0_IDX_REGION=WEIGHTS, DMA0_IDX=0, DMA0_IDX_MAX=3)


def kernel_wait(unfinished=0):
    return command(u55_commands.KERNEL_WAIT, unfinished)


def emulate(*steps, outputs=8, indices=(2, 0, 3, 1)):
    stream = b"".join(steps) + command(u55_commands.STOP)
    ports = [Port((8,), 1, INPUT[1], SCRATCH)], [Port((outputs,), 1, OUTPUT[1], SCRATCH)]
    npu = Npu(Blob(Target("u85", 128), stream, np.int32(indices).tobytes(), 40, *ports))
    return np.frombuffer(npu.run([np.int8(VALUES).tobytes()])[0], np.int8).tolist()


@pytest.mark.parametrize(
    ("kind", "constant", "result"),
    [
        ("divide", -2, [3, 1, 0, 0, -2, -1, -50, -2]),
        ("greater or equal", 2, [0, 0, 0, 0, -1, -1, -1, -1]),
        ("and not", 5, [-8, -8, 0, 0, 0, 2, 96, 0]),
        ("logical shift right", 4, [15, 15, 0, 0, 0, 0, 6, 0]),
    ],
)
def test_an_elementwise_operation_computes_what_its_name_says(kind, constant, result):
    assert emulate(kernel(kind, INPUT, OUTPUT, constant)) == result


def test_without_a_clamp_the_output_keeps_the_low_bits():
    assert emulate(kernel("add", INPUT, OUTPUT, 100))[6] == 127
    assert emulate(kernel("add", INPUT, OUTPUT, 100, ACTIVATION=1 << 12))[6] == 200 - 256


@pytest.mark.parametrize(
    ("rounding", "halves"),
    [("floor", [-2, -1, 0, 1]), ("symmetric", [-2, -1, 1, 2]), ("double upward", [-1, 0, 1, 2])],
)
def test_each_further_rounding_treats_a_half_in_its_own_way(rounding, halves):
    assert rescale(np.array([-3, -1, 1, 3]), 2**31, 32, rounding).tolist() == halves


def test_a_double_rounding_first_rounds_at_the_bit_that_it_is_given():
    three_eighths = np.array([3])  # that is 1.5 quarters, which round to a half, and that to one
    assert [rescale(three_eighths, 1, 3, "double", first).item() for first in (31, 1)] == [0, 1]


def test_a_result_can_be_stored_transposed_or_reversed():
    transposed = kernel("sum pool", INPUT, OUTPUT, OFM_PRECISION=0x101 | 2 << 11, OFM_STRIDE_X=2)
    assert emulate(transposed) == [-7, 5, -3, 2, 0, 100, 1, 5]
    assert emulate(kernel("sum pool", INPUT, OUTPUT, OFM_PRECISION=0x101 | 2 << 9)) == VALUES[4:] + VALUES[:4]


def test_an_argmax_gives_the_column_of_the_largest_value():
    floor_of_16_bits = (5 << 13 | 16) << 32 | 1
    step = kernel("argmax over columns", (SCRATCH, 3), OUTPUT, shape=(1, 1, 1), OFM_SCALE=floor_of_16_bits)
    window = registers(KERNEL_WIDTH_M1=4, IFM_STRIDE_X=1)
    assert emulate(step[:-4], window, step[-4:], outputs=1) == [3]


def test_a_bilinear_resize_weighs_the_two_neighbours():
    halves = {"RESIZE_X_SCALE_N_M1": 1, "RESIZE_X": 1 << 16 | 1, "RESIZE_Y_SCALE_N_M1": 0, "RESIZE_Y": 0}
    halves |= {"RESIZE_X_OFFSET": 0, "RESIZE_Y_OFFSET": 0, "KERNEL_WIDTH_M1": 1, "OFM_SCALE": 16 << 32 | 1}
    doubled = emulate(kernel("bilinear resize", INPUT, OUTPUT, shape=(1, 3, 2), **halves), outputs=6)
    assert doubled == [-14, -6, -2, -1, 10, 4]


def test_a_dma_gathers_and_scatters():
    assert emulate(indexed_dma("SRC")) == [5, 2, -7, -3, 100, 5, 0, 1]
    assert emulate(indexed_dma("DST")) == [0, 1, 100, 5, -7, -3, 5, 2]
    with pytest.raises(IllegalProgram, match="output 0 holds memory that no operation wrote"):
        emulate(indexed_dma("SRC"), indices=(2, 0, 4, 1))


def test_a_kernel_goes_on_from_the_accumulators_of_the_one_before():
    steps = kernel("sum pool", INPUT, OUTPUT, ACC_FORMAT=NO_OUTPUT), kernel("sum pool", INPUT, OUTPUT, ACC_FORMAT=KEEP)
    assert emulate(*steps) == [-14, -6, 0, 2, 10, 4, 127, 10]


CHAINED = kernel("add", INPUT, CHAIN, 1) + kernel("multiply", CHAIN, OUTPUT, -1)


def test_a_chain_takes_one_place_in_the_queue():
    copy = dma(MIDDLE, (SCRATCH, 24))
    assert emulate(kernel("add", INPUT, MIDDLE), CHAINED, kernel_wait(1), copy) == [-1 - value for value in VALUES]
    with pytest.raises(IllegalProgram, match=r"operation 4 \(DMA.* reads what operation 1 .* lacks a wait"):
        emulate(kernel("add", INPUT, MIDDLE), CHAINED, copy)


def loop(limit):
    """Add 3 to each value until the first is no longer below the limit."""
    before = kernel("add", INPUT, OUTPUT)
    condition = kernel("greater", OUTPUT, MIDDLE, limit - 1, shape=(1, 1, 1)) + kernel(
        "not", MIDDLE, MIDDLE, shape=(1, 1, 1)
    )
    back = command(u85_commands.BRANCH, 1, len(before))
    return before + kernel("add", OUTPUT, OUTPUT, 3) + condition + kernel_wait() + back


def test_a_branch_follows_the_last_result():
    assert emulate(loop(4)) == [value + 12 for value in VALUES]


def test_a_loop_that_never_ends_is_stopped():
    with (
        mock.patch("etsuite.flows.arm.emulator.checks.MAX_WORK", 2**25),
        pytest.raises(NotModelled, match=r"a loop of more than \d+ turns"),
    ):
        emulate(loop(200))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([kernel("add", CHAIN, OUTPUT)], "reads a chaining buffer that nothing in its chain wrote"),
        ([kernel("add", INPUT, CHAIN)], "is chained, and nothing takes its result before the stop"),
        ([kernel("add", INPUT, CHAIN), kernel("max pool", INPUT, OUTPUT)], "and is not elementwise"),
        ([kernel("sum pool", INPUT, OUTPUT, ACC_FORMAT=KEEP)], "the kernel before it left nothing there"),
        ([CHAINED, dma(MIDDLE, INPUT)], "operation 3 .* overwrites what operation 1 .* lacks a wait"),
        ([dma(INPUT, MIDDLE), dma(MIDDLE, OUTPUT)], "operation 2 .* reads what operation 1 .* lacks a wait"),
        ([CHAINED, kernel("add", OUTPUT, MIDDLE, BLOCKDEP=1)], "block dependency of 1 is too large"),
        ([CHAINED, kernel_wait(), command(u85_commands.BRANCH, 1, 0)], "has no condition"),
        ([command(u85_commands.BRANCH, 0, 4)], "leads to 0x4, where no command before the stop starts"),
        ([kernel("channel sum", INPUT, OUTPUT, shape=(1, 2, 1), ACC_FORMAT=5 << 8)], "microblock of 4 by 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stream_that_has_no_defined_result_is_refused(steps, message):
    with pytest.raises(IllegalProgram, match=message):
        emulate(*steps)


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([kernel("add", INPUT, OUTPUT, ACTIVATION=10)], "the built-in tanh function, in operation 1"),
        ([kernel("divide", INPUT, OUTPUT, 0)], "a division by zero, in operation 1"),
        ([command(u85_commands.RESIZE, 1)], "the command 0x0007 with the parameter 1"),
        ([kernel("sum pool", INPUT, OUTPUT, ACC_FORMAT=NO_OUTPUT, OFM_BLK_WIDTH_M1=0)], "more than one block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_modelled_is_named(steps, name):
    with pytest.raises(NotModelled, match=name):
        emulate(*steps)


def test_an_operation_keeps_its_place_and_its_registers():
    stream = CHAINED + command(u55_commands.STOP)
    first, second = Npu(Blob(Target("u85", 128), stream, b"", 40, [], [])).program.operations
    assert (second.command.number, second.command.position) == (2, len(CHAINED) - 4)
    assert (first.command.registers["OP_SCALAR"], second.command.registers["OP_SCALAR"]) == (1, 2**32 - 1)


def test_the_fast_decoder_reads_bytes_or_indices_into_its_palette():
    palette = (2 * 5) << 112 | (2 * 200 + 1) << 121  # 5 and -200

    def weights(header, first_byte, count):
        return unpack_fast(header.to_bytes(32, "little") + bytes([first_byte]).ljust(32, b"\0"), count).tolist()

    assert weights(1 | 3 << 104, 0xFF, 2) == [-4, -3]
    assert weights(palette, 0x10, 2) == [5, -200]
    assert weights(palette | 2, 0b00010100, 4) == [5, -200, -200, 5]
    with pytest.raises(IllegalProgram, match="fewer than it needs"):
        weights(1, 0, 33)


def test_weights_that_are_marked_as_sparse_must_be():
    shape = {"taps": (1, 1), "dilation": (1, 1), "stride": (1, 1), "input_depth": 4, "output_depth": 1}
    blocks = {"input_bits": 8, "input_block_depth": 128, "block_depth": 16, "micro_depth": 8, "cores": 1}
    order = U85WeightOrder("depth first", **shape, **blocks, is_fast=True, is_sparse=True, idle_taps=0)

    def weights(*values):
        return read_weights(order, [b"\1".ljust(32, b"\0") + bytes(values).ljust(8 * 128, b"\0")]).ravel().tolist()

    assert weights(0, 5, 7, 0) == [0, 5, 7, 0]
    with pytest.raises(IllegalProgram, match="said to be sparse, and are not"):
        weights(0, 5, 7, 1)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(1, 255)), min_size=1, max_size=3))
def test_a_damaged_stream_runs_or_gets_one_of_the_emulators_own_errors(damage):
    stream = bytearray(loop(4) + indexed_dma("SRC") + command(u55_commands.DMA_WAIT) + CHAINED)
    for place, bits in damage:
        stream[int(place * len(stream))] ^= bits
    try:
        with mock.patch("etsuite.flows.arm.emulator.checks.MAX_WORK", 2**24):
            assert len(emulate(bytes(stream))) == 8
    except (BadBlob, IllegalProgram, NotModelled) as error:
        assert str(error)
