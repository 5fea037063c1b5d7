import pytest
import torch

QUANTIZED_IO = "xnnpack_static_int8_quantized_io"


def integer_edges(trial):
    """Asks the serialized program, not the graph."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(trial.pte)
    meta, int8 = program.metadata("forward"), 1
    return {
        "int8_inputs": sum(meta.input_tensor_meta(at).dtype() == int8 for at in range(meta.num_inputs())),
        "int8_outputs": sum(meta.output_tensor_meta(at).dtype() == int8 for at in range(meta.num_outputs())),
    }


def test_a_two_input_add_takes_and_returns_integers(run, function):
    ramp = torch.linspace(0, 1, 256)
    result = run(QUANTIZED_IO, lambda: (function(torch.add), (ramp, 3 * ramp)), probe=integer_edges)
    assert (result.verdict, result.metrics) == ("pass", {"int8_inputs": 2, "int8_outputs": 1})
    assert (len(result.input_quant), len(result.output_quant)) == (2, 1)
    pairs = [*result.input_quant, *result.output_quant]
    assert [pair.scale for pair in pairs] == pytest.approx([1 / 255, 3 / 255, 4 / 255], rel=0.02)
    assert [(type(pair.zero_point), pair.zero_point) for pair in pairs] == [(int, -128)] * 3


def test_edges_that_were_not_quantized_stay_as_they_are(run, function):
    def build():
        return function(lambda i, x, y: (i + 1, x * y)), (torch.arange(3), torch.randn(4, 8), torch.randn(4, 8))

    result = run(QUANTIZED_IO, build, probe=integer_edges)
    assert (result.verdict, result.metrics) == ("pass", {"int8_inputs": 2, "int8_outputs": 1})
    assert [pair is not None for pair in (*result.input_quant, *result.output_quant)] == [
        False,
        True,
        True,
        False,
        True,
    ]


def test_4_bit_weights_are_judged_as_4_bits_and_skip_odd_widths(run):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(64, 20), torch.nn.Linear(20, 8)), (torch.randn(4, 64),)

    def width(trial):
        return {"bits": trial.quantized_reference.lineage[0].bits}

    result = run("xnnpack_dynamic_int8_int4_weights", build, probe=width)
    assert (result.verdict, result.metrics) == ("pass", {"bits": 4})
    assert (result.quantized_ops, result.float_ops, result.cpu_ops) == (1, 1, {})
    assert 15 < result.snr_db < 32
