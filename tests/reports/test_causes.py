import pytest

from etsuite.reports.catalogue.causes import causes_in, group_causes, whose_fault
from etsuite.reports.results.record import FAILING, Culprit
from etsuite.reports.results.signatures import signature

OPERATORS = [f"op{letter}{other}" for letter in "abcdef" for other in "abcdefghij"]


def causes(results):
    return group_causes([result for result in results if result.verdict in FAILING], results)


@pytest.mark.parametrize(
    "messages",
    [
        ("Expected rank 4, got shape [2, 3]", "Expected rank 2, got shape [1, 3, 197, 64]"),
        ("no kernel for aten.add.Tensor", "no kernel for aten::_softmax.out"),
        ("bad node aten_convolution_default_3 at 0x7f3a", "bad node aten_add_tensor at 0x55e1c0"),
        ("cannot read /tmp/tmpab12/out.tosa", "cannot read /var/tmp/x/y/out.tosa"),
        ("npu.MUL.default: bad node npu_negate_default", "dsp::ADD: bad node dsp_abs_default"),
        ("KeyError: 'conv'", "KeyError: 'linear'"),
        ("tensor getitem_1 has no writer", "tensor getitem has no writer"),
        ("Expected p_layer0_weight to be NCHW", "Expected b_buffer2 to be NCHW"),
        ("Unhandled dtype Half", "Unhandled dtype torch.int64"),
        ("scale -1.5e-05 is too small\nin one graph", "scale 3 is too small\nin another"),
    ],
)
def test_particulars_do_not_split_a_cause(messages):
    assert signature(messages[0]) == signature(messages[1])


@pytest.mark.parametrize(
    "messages",
    [
        ("KeyError: 'conv'", "ValueError: 'conv'"),
        ("killed by SIGSEGV", "killed by SIGABRT"),
        ("threw std::bad_alloc", "threw std::out_of_range"),
        ("bad rank 4", "bad axis 4"),
    ],
)
def test_other_words_are_another_cause(messages):
    assert signature(messages[0]) != signature(messages[1])


def test_errors_group_across_flows_but_not_across_stages(result):
    found = causes(
        [
            result("add[a]", "error", message="rank 5"),
            result("mul[a]", "error", message="rank 6", flow="dsp"),
            result("sub[a]", "error", message="rank 6", stage="run"),
        ]
    )
    assert [(c.stage, c.title, c.flows) for c in found] == [
        ("lower", "rank 5 (add, mul)", ["dsp", "npu"]),
        ("run", "rank 6 (sub)", ["npu"]),
    ]


def test_errors_group_by_where_they_were_raised_and_then_by_their_text(result):
    clamp, relay = Culprit("ClampPass", "npu/passes/clamp.py", 25, False), Culprit("compile", "npu/cc.py", 9, False)
    raised = [(clamp, "index 1"), (clamp, "index 2"), (relay, "index 3"), (relay, "no memory"), (None, "index 4")]
    found = causes([result(f"add[{n}]", "error", message=text, culprit=at) for n, (at, text) in enumerate(raised)])
    assert sorted((cause.title, len(cause.results)) for cause in found) == [
        ("ClampPass, clamp.py:25: index 1 (add)", 2),
        ("compile, cc.py:9: index 3 (add)", 1),
        ("compile, cc.py:9: no memory (add)", 1),
        ("index 4 (add)", 1),
    ]
    assert found[0].reason == "backend: ClampPass: index 1 (add)"
    assert found[0].as_dict()["culprit"]["line"] == 25


def test_one_bug_that_needs_a_neighbour_or_a_layout_is_one_cause(result):
    results = [result(f"softmax[{number}]", about=["softmax"]) for number in range(60)]
    results += [result(f"layout[{n}]", "mismatch", about=["softmax"], tags=["channels_last"]) for n in range(3)]
    for neighbour, verdict in {"conv2d": "mismatch", "max_pool2d": "imprecise", "avg_pool2d": "mismatch"}.items():
        results += [result(f"{neighbour}[{number}]", verdict, about=[neighbour, "softmax"]) for number in range(2)]
    results.append(result("gelu[0]", "imprecise", about=["gelu"]))
    found = [(cause.verdict, cause.title, len(cause.results)) for cause in causes(results)]
    assert found == [("mismatch", "softmax", 9), ("imprecise", "gelu", 1)]


def test_a_cause_on_an_axis_reads_as_a_sentence(result):
    results = [result(f"{op}[0]", about=[op]) for op in OPERATORS]
    results += [result(f"{op}[1]", "mismatch", about=[op], tags=["channels_last"]) for op in OPERATORS[:3]]
    assert "wrong numbers on inputs that are channels_last (" in causes(results)[0].sentence


def test_wrong_numbers_are_put_down_to_an_axis_or_an_operator(result):
    results = [
        result(
            f"{op}[{tag}]", "mismatch" if op == "gelu" or (tag == "channels_last" and n < 41) else "pass", tags=[tag]
        )
        for n, op in enumerate([*OPERATORS, "gelu"])
        for tag in ("float32", "float16", "empty", "channels_last")
    ]
    results.append(result("chain[x]", "mismatch", about=["gelu", "opaa"], tags=["chain"]))
    axis, operator = causes(results)
    assert axis.trait == ("axis", "channels_last")
    assert axis.title.startswith("channels_last (")
    assert (operator.title, len(operator.results)) == ("gelu", 5)


def test_a_tag_that_passing_cases_share_as_often_is_not_blamed(result):
    results = [
        result(f"{op}[{n}]", "mismatch" if op in OPERATORS[:2] and n < 2 else "pass", tags=["broadcast"] * (n % 2))
        for op in OPERATORS[:3]
        for n in range(4)
    ]
    assert [cause.trait for cause in causes(results)] == [("operator", "opaa"), ("operator", "opab")]


def test_a_flow_that_is_wrong_everywhere_is_one_cause(result):
    (cause,) = causes([result(f"{op}[a]", "imprecise") for op in OPERATORS])
    assert cause.title.startswith("most of what the flow runs")


def test_a_users_test_with_no_operator_still_has_a_cause(result):
    (cause,) = causes(
        [result(f"test_{n}", "mismatch", about=[], message=f"{n} of 9 elements differ") for n in range(3)]
    )
    assert (cause.title, len(cause.results)) == ("0 of 9 elements differ", 3)


@pytest.mark.parametrize(
    ("verdict", "fields", "fault"),
    [
        ("invalid", {"stage": "reference"}, "case"),
        ("invalid", {"stage": "export"}, "export"),
        ("error", {"stage": "quantize"}, "quantizer"),
        ("quant_loss", {}, "quantizer"),
        ("error", {"stage": "lower", "delegates": 0}, "backend"),
        ("mismatch", {}, "backend"),
        ("mismatch", {"delegates": 0}, "portable kernel"),
        ("mismatch", {"delegates": 0, "evidence": "reference"}, "backend"),
        ("crash", {"stage": "run", "delegates": 0, "cpu_ops": {"aten.add.Tensor": 1}}, "portable kernel"),
        ("crash", {"stage": "run", "delegates": 0}, "backend"),
        ("mismatch", {"suite_fault": True}, "etsuite"),
        ("mismatch", {"suite_fault": True, "at_fault": "backend"}, "etsuite"),
        ("mismatch", {"delegates": 0, "at_fault": "backend"}, "backend"),
        ("mismatch", {"at_fault": "quantizer"}, "quantizer"),
        ("mismatch", {"message": "already after quantizing, 3 values differ"}, "backend"),
    ],
)
def test_whose_fault(result, verdict, fields, fault):
    assert whose_fault(result("add[a]", verdict, **fields)) == fault


def test_an_error_in_lowering_with_no_backend_is_the_fault_of_export(result):
    assert whose_fault(result("add[a]", "error", stage="lower"), has_backend=False) == "export"


def test_a_leftover_operator_that_is_wrong_with_no_backend_too_is_not_the_backends_fault(result, store):
    results = [
        result("flip[a]", "mismatch", flow="cpu", delegates=0),
        result("flip[a]", "mismatch", credited=[], cpu_ops={"aten.flip.default": 1}),
    ]
    (cause,) = causes_in(store(results, non_delegating=["cpu"]), results)
    assert (cause.fault, cause.flows) == ("portable kernel", ["cpu", "npu"])


@pytest.mark.parametrize(("non_delegating", "quantized_ops"), [([], None), (["cpu"], 1)])
def test_a_flow_that_may_delegate_or_that_quantizes_excuses_no_backend(result, store, non_delegating, quantized_ops):
    other = result("flip[a]", "error", flow="cpu", delegates=0, quantized_ops=quantized_ops)
    failure = result("flip[a]", "error")
    (cause,) = causes_in(store([other, failure], non_delegating=non_delegating), [failure])
    assert cause.fault == "backend"


def test_a_graph_that_no_longer_exports_once_quantized_is_the_quantizers_fault(result):
    run = [result("elu[a]", "error", stage="export"), result("add[a]", quantized_ops=1)]
    assert [cause.fault for cause in group_causes(run[:1], run)] == ["quantizer"]


def test_one_complaint_about_several_operators_is_one_cause_without_the_status_code(result):
    text = "op.cpp: no int32 for {} (method->execute() failed with error 0x12)"
    run = [result(op, "error", message=text.format(op.upper())) for op in ("exp", "tanh")]
    assert [cause.title for cause in group_causes(run, run)] == ["op.cpp: no int32 for EXP (exp, tanh)"]


def test_wrong_numbers_that_the_runner_put_down_to_a_compiler_are_a_cause_of_their_own(result):
    compiler = Culprit("Compiler", "npu/compiler.py", 1, False)
    found = causes([result("add[a]", "mismatch", culprit=compiler), result("add[b]", "mismatch"), result("pad[a]")])
    sentences = {cause.sentence for cause in found}
    assert sentences == {"Compiler gives wrong numbers for add.", "The backend gives wrong numbers for add."}
