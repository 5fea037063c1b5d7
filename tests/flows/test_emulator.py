"""The Ethos-U emulator by itself, on streams that are written by hand, and on damaged ones."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from etsuite.flows.arm.emulator import u55_commands as commands
from etsuite.flows.arm.emulator.arithmetic import rescale
from etsuite.flows.arm.emulator.blob import read_blob
from etsuite.flows.arm.emulator.compression import decompress
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import SCRATCH, STATE, WEIGHTS
from etsuite.flows.arm.emulator.npu import Npu

CODES = {name: code for code, name in commands.REGISTERS.items()}
SIZE = 16  # elements of every tensor here: one row of pixels, of one channel each
INPUT, MIDDLE, OUTPUT = (SCRATCH, 0), (SCRATCH, 16), (SCRATCH, 32)
VALUES = np.arange(-8, 8, dtype=np.int8)
ADD, MULTIPLY = 1, 0
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def command(code, parameter=0):
    return struct.pack("<HH", code, parameter)


def registers(**values):
    def one(code, value):
        if code & commands.LONG:
            return struct.pack("<HHI", code, value >> 32, value % 2**32)
        return command(code, value % 2**16)

    return b"".join(one(CODES[name], value) for name, value in values.items())


def feature_map(prefix, place):
    fields = {"REGION": place[0], "BASE0": place[1], "STRIDE_X": 1, "STRIDE_Y": SIZE, "ZERO_POINT": 0}
    fields |= {"WIDTH0_M1": SIZE - 1, "HEIGHT0_M1": 0, "PRECISION": 0x101 if prefix == "OFM" else 1}
    return registers(**{f"{prefix}_{name}": value for name, value in fields.items()})


def elementwise(kind, source, other, target, **more):
    """`other` is a place, or a constant."""
    is_constant = isinstance(other, int)
    second = feature_map("IFM2", INPUT if is_constant else other)
    second += registers(IFM2_BROADCAST=0x80 * is_constant, IFM2_SCALAR=other if is_constant else 0)
    shape = registers(OFM_HEIGHT_M1=0, OFM_WIDTH_M1=SIZE - 1, OFM_DEPTH_M1=0)
    shape += registers(OFM_BLK_HEIGHT_M1=0, OFM_BLK_WIDTH_M1=SIZE // 2 - 1, OFM_BLK_DEPTH_M1=7)
    plain = registers(OFM_SCALE=1, OPA_SCALE=1, OPB_SCALE=1, IFM_UPSCALE=0, ACC_FORMAT=0, BLOCKDEP=0)
    plain += registers(ACTIVATION=0, ACTIVATION_MIN=-128, ACTIVATION_MAX=127)
    maps = feature_map("IFM", source) + second + feature_map("OFM", target)
    return maps + shape + plain + registers(**more) + command(commands.ELEMENTWISE, kind)


def dma(source, target):
    ends = registers(DMA0_SRC_REGION=source[0], DMA0_SRC=source[1], DMA0_DST_REGION=target[0], DMA0_DST=target[1])
    return ends + registers(DMA0_LEN=SIZE) + command(commands.DMA_START)


def blob(*steps, product=0, log2_macs=7, **more):
    stream = b"".join(steps) + command(commands.STOP)
    actions = b"COP1" + struct.pack("<III", 1, product << 28 | log2_macs, 0)
    actions += struct.pack("<BBH", 2, 0, len(stream) // 4) + stream
    blocks = {"vela_bin_stream": b"", "cmd_data": actions, "weight_data": bytes(range(SIZE))}
    blocks["scratch_size"] = struct.pack("<I", 3 * SIZE)
    for name, (region, offset) in {"inputs": INPUT, "outputs": OUTPUT}.items():
        blocks[name] = struct.pack("<10i", 1, 1, 1, 1, 1, SIZE, 1, 1, offset, region)
    blocks |= {**more, "vela_end_stream": b""}
    padded = (struct.pack("<16sI12x", name.encode(), len(data)) + data for name, data in blocks.items())
    return b"".join(block + bytes(-len(block) % 16) for block in padded)


def emulate(data, calls=1):
    npu = Npu(read_blob(data))
    outputs = [npu.run([VALUES.tobytes()]) for _ in range(calls)]
    return np.frombuffer(outputs[-1][0], np.int8).tolist()


DMA_WAIT, KERNEL_WAIT = command(commands.DMA_WAIT), command(commands.KERNEL_WAIT)
ADD_WEIGHTS = blob(dma((WEIGHTS, 0), MIDDLE), DMA_WAIT, elementwise(ADD, INPUT, MIDDLE, OUTPUT))


def test_a_stream_computes_from_the_input_and_the_weights():
    assert emulate(ADD_WEIGHTS) == list(range(-8, 24, 2))


def test_a_result_is_clamped_to_the_activations_range():
    clamped = emulate(blob(elementwise(MULTIPLY, INPUT, 100, OUTPUT, ACTIVATION_MIN=-5)))
    assert clamped == [-5] * 8 + [0, 100] + [127] * 6


def test_state_starts_as_the_blob_says_and_lasts_from_call_to_call():
    state = (STATE, 0)
    steps = elementwise(ADD, INPUT, state, state), elementwise(ADD, state, 0, OUTPUT)
    data = blob(*steps, persistent_size=struct.pack("<I", SIZE), persistent_init=bytes([1] * SIZE))
    assert emulate(data, calls=3) == [1 + 3 * value for value in range(-8, 8)]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([elementwise(ADD, INPUT, 1, (WEIGHTS, 0))], r"operation 1 \(add, .* writes into the weights"),
        ([elementwise(ADD, INPUT, 1, (SCRATCH, 33))], "operation 1 .* writes bytes 33 to 48 .* which has only 48"),
        ([elementwise(ADD, (WEIGHTS, 1), 1, OUTPUT)], "operation 1 .* reads bytes 1 to 16 of the weights"),
        ([elementwise(ADD, (STATE, 0), 1, OUTPUT)], "operation 1 .* reads the state, and the program has none"),
        ([elementwise(ADD, INPUT, 1, MIDDLE)], "output 0 holds memory that no operation wrote"),
        ([elementwise(ADD, INPUT, MIDDLE, OUTPUT)], "depends on memory that nothing wrote: operation 1"),
        (
            [dma((WEIGHTS, 0), MIDDLE), elementwise(ADD, INPUT, MIDDLE, OUTPUT)],
            r"operation 2 .* reads what operation 1 \(DMA, .* lacks a wait",
        ),
        (
            [elementwise(ADD, INPUT, 1, MIDDLE), dma(MIDDLE, OUTPUT)],
            r"operation 2 \(DMA, .* reads what operation 1 .* lacks a wait",
        ),
        (
            [elementwise(ADD, INPUT, 1, OUTPUT), dma((WEIGHTS, 0), INPUT)],
            "operation 2 .* overwrites what operation 1 .* lacks a wait",
        ),
        (
            [elementwise(ADD, INPUT, 1, MIDDLE), elementwise(ADD, MIDDLE, 1, OUTPUT, BLOCKDEP=2)],
            "operation 2 .* reads what operation 1 .* block dependency of 2 is too large",
        ),
    ],
)
def test_what_the_chip_would_let_through_is_refused(steps, message):
    with pytest.raises(IllegalProgram, match=message):
        emulate(blob(*steps))


@pytest.mark.parametrize(
    ("steps", "added"),
    [
        ([elementwise(ADD, INPUT, 1, MIDDLE), KERNEL_WAIT, dma(MIDDLE, OUTPUT)], 1),
        ([elementwise(ADD, INPUT, 1, MIDDLE), elementwise(ADD, MIDDLE, 1, OUTPUT, BLOCKDEP=1)], 2),
        ([elementwise(MULTIPLY, MIDDLE, 0, MIDDLE), elementwise(ADD, INPUT, MIDDLE, OUTPUT)], 0),
    ],
    ids=["with the wait", "with a dependency that suffices", "with garbage that changes nothing"],
)
def test_its_right_twin_runs(steps, added):
    assert emulate(blob(*steps)) == list(range(-8 + added, 8 + added))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (blob(command(0x04)), "the command 0x0004"),
        (blob(elementwise(ADD, INPUT, 1, OUTPUT, ACTIVATION=3)), "the built-in tanh function, in operation 1"),
        (blob(elementwise(ADD, INPUT, 1, OUTPUT, ACC_FORMAT=2)), "the mode 2 of 'accumulator' in ACC_FORMAT"),
        (blob(command(commands.DMA_START)), "the value that DMA0_LEN has before a stream sets it"),
        (blob(new_block=b""), "the blob's block 'new_block'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_modelled_is_named(data, name):
    with pytest.raises(NotModelled, match=name):
        emulate(data)


@pytest.mark.parametrize("npu", [{"product": 7}, {"log2_macs": 9}, {"product": 2, "log2_macs": 6}])
def test_a_blob_for_an_npu_that_does_not_exist_is_refused(npu):
    with pytest.raises(BadBlob, match="NPU"):
        emulate(blob(**npu))


@pytest.mark.parametrize(
    ("rounding", "halves"), [("natural", [-1, 0, 1, 2]), ("truncate", [-1, 0, 0, 1]), ("double", [-2, -1, 1, 2])]
)
def test_each_rounding_treats_a_half_in_its_own_way(rounding, halves):
    assert rescale(np.array([-3, -1, 1, 3]), 2**31, 32, rounding).tolist() == halves


def test_every_cut_of_a_blob_is_refused():
    for length in range(len(ADD_WEIGHTS)):
        with pytest.raises(BadBlob):
            read_blob(ADD_WEIGHTS[:length])


@pytest.fixture(scope="module")
def compiled(run, tmp_path_factory):
    """What Vela makes of a convolution, a table and a pool."""
    pytest.importorskip("ethosu")
    path = tmp_path_factory.mktemp("compiled") / "blob"

    def build():
        return nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.AvgPool2d(2), nn.Sigmoid()), (torch.randn(1, 4, 4, 4),)

    def keep(trial):
        path.write_bytes(trial.delegates[0].processed_bytes)
        return {}

    assert run("arm_ethos_u55", build, probe=keep).verdict == "pass"
    return path.read_bytes()


@seeded
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(1, 255)), min_size=1, max_size=4))
def test_a_damaged_blob_runs_or_gets_one_of_the_emulators_own_errors(compiled, damage):
    data = bytearray(compiled)
    for place, bits in damage:
        data[int(place * len(data))] ^= bits
    try:
        npu = Npu(read_blob(bytes(data)))
        outputs = npu.run([bytes(port.size) for port in npu.blob.inputs])
    except (BadBlob, IllegalProgram, NotModelled) as error:
        assert str(error)
    else:
        assert list(map(len, outputs)) == [port.size for port in npu.blob.outputs]


@seeded
@given(st.integers(0, 2**32), st.integers(1, 600), st.sampled_from([1, 3, 20, 255]), st.sampled_from([0, 0.5, 0.97]))
def test_weights_that_vela_compresses_come_back(seed, count, largest, zeros):
    codec = pytest.importorskip("ethosu.mlw_codec")
    random = np.random.default_rng(seed)
    weights = (random.integers(-largest, largest + 1, count) * (random.random(count) >= zeros)).tolist()
    assert decompress(bytes(codec.encode(weights)), count)[:count].tolist() == weights


@seeded
@given(st.binary(max_size=200))
def test_any_bytes_decompress_to_weights_or_are_refused(stream):
    try:
        weights = decompress(stream, 1000)
    except IllegalProgram as error:
        assert str(error)
    else:
        assert np.abs(weights).max(initial=0) <= 255
