import pytest
import torch
from torch import nn

from etsuite import checks
from etsuite.pipeline.editing import Pipeline


@pytest.fixture
def pipeline(run_case, module):
    def build():
        return module(lambda m, x: m.linear(x).cumsum(0), linear=nn.Linear(8, 4)), torch.randn(3, 8)

    return lambda flow="xnnpack_static_int8": Pipeline(lambda stages: run_case(flow, build, stages=stages))


def test_checks_that_hold_leave_a_pass(pipeline):
    result = (
        pipeline()
        .check("quantize", checks.quantize_nodes_present(), checks.ops_present("aten.linear.default"))
        .check("lower", checks.delegate_count(1), checks.ops_absent("linear"), checks.op_counts({"cumsum": 1}))
        .check("lower", checks.ops_present("cumsum"))
        .check("compare", checks.min_snr(20), checks.min_cosine(0.99))
        .run()
    )
    assert result.verdict == "pass", result.message


@pytest.mark.parametrize(
    ("after", "check", "message"),
    [
        ("reference", checks.quantize_nodes_present(), "no quantize node"),
        ("lower", checks.ops_present("linear"), "linear is not in the graph"),
        ("lower", checks.ops_absent("cumsum"), "still has aten.cumsum.default"),
        ("export", checks.op_counts({"aten.cumsum.default": 2}), "is in the graph 1 times, expected 2"),
        ("lower", checks.op_counts({"cumsun": 0}), "no operator named cumsun"),
        ("lower", checks.ops_absent("cumsun"), "no operator named cumsun"),
        ("lower", checks.delegate_count(2), "1 delegates, expected 2"),
        ("compare", checks.min_snr(90), "under 90"),
        ("compare", checks.min_cosine(1.0), "under 1"),
        ("lower", checks.min_snr(1), "only after the compare stage"),
    ],
)
def test_a_check_that_does_not_hold_fails_at_its_own_stage(pipeline, after, check, message):
    result = pipeline().check(after, check).run()
    assert (result.verdict, result.stage) == ("error", f"check_{after}")
    assert message in result.message


def test_stages_can_be_added_replaced_and_dropped(pipeline):
    def double(trial):
        trial.outputs[0][0] *= 2

    assert pipeline().add("double", double, before="compare").run().verdict == "mismatch"
    assert pipeline().replace("quantize", lambda trial: None).run().quantized_ops is None
    assert pipeline().drop("run").run().verdict == "lowered"
    assert pipeline().drop("compare").run().verdict == "lowered"


def test_a_comparison_that_was_replaced_gives_no_pass(pipeline):
    assert pipeline("portable").replace("compare", lambda trial: None).run().verdict == "lowered"


def test_a_misspelt_stage_lists_the_stages(pipeline):
    with pytest.raises(ValueError, match=r"Did you mean lower\? The stages are build, reference, quantize, export"):
        pipeline().drop("lowr")
