import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from etsuite import HostRuntime, Limit, Subject, Unavailable


class Tampering(HostRuntime):
    """The real runtime, with one sample's outputs changed."""

    def __init__(self, sample):
        object.__setattr__(self, "sample", sample)

    def run(self, trial, samples):
        outputs = super().run(trial, samples)
        outputs[self.sample][-1] = outputs[self.sample][-1] * 1.01
        return outputs


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        return self.total.add_(x) * 2


def linear():
    return nn.Linear(4, 3), torch.randn(2, 4)


@pytest.fixture
def changed(registry):
    return lambda name, **fields: dataclasses.replace(registry.flows[name], **fields)


def test_a_pass_records_what_happened(run_case):
    result = run_case("xnnpack", linear)
    assert (result.verdict, result.evidence, result.delegates, result.cpu_ops) == ("pass", "runtime", 1, {})
    assert {"aten.linear.default", "aten.addmm.default"} <= set(result.ops)
    assert result.snr_db > 100 and result.bound_ratio < 1 and len(result.pte_sha256) == 64


def test_a_case_follows_from_the_seed_and_its_id(run_case):
    def digest(**fields):
        return run_case("portable", linear, **fields).pte_sha256

    assert digest() == digest()
    assert len({digest(), digest(seed=1), digest(id="other")}) == 3


def test_what_the_backend_leaves_is_run_and_called_fallback(run_case, module):
    result = run_case("xnnpack", lambda: (module(lambda m, x: x.cumsum(0)), torch.randn(5)))
    assert (result.verdict, result.evidence, result.credited) == ("fallback", "runtime", [])
    assert result.snr_db > 100


def test_only_the_delegated_operator_is_credited(run_case, module):
    result = run_case("xnnpack", lambda: (module(lambda m, x: x.cumsum(0).sigmoid()), torch.randn(5)))
    assert (result.verdict, result.about, result.credited) == ("pass", ["cumsum", "sigmoid"], ["sigmoid"])


def test_nested_outputs_and_inputs_that_are_no_tensors(run_case, module, changed):
    def build():
        def forward(m, pair, scale, flag, mode, nothing):
            return {"sum": (pair[0] + pair["y"]) * scale, "rest": [F.gelu(pair[0], approximate=mode), (-pair[0],)]}

        return module(forward), ({0: torch.randn(3), "y": torch.randn(3)}, 2.5, True, "tanh", None)

    assert run_case("portable", build).verdict == "pass"
    assert run_case(changed("portable", runner=Tampering(0)), build).worst.startswith("output 2")


def test_a_dynamic_case_runs_at_other_sizes(run_case, changed):
    def build():
        return nn.Linear(4, 3), torch.randn(4, 4), ({0: torch.export.Dim("batch", min=2, max=9)},)

    assert run_case("xnnpack", build).verdict == "pass"
    assert run_case(changed("xnnpack", runner=Tampering(2)), build).verdict in ("imprecise", "mismatch")


def test_a_mutated_buffer_is_followed_over_several_calls(run_case, changed):
    class Forgetful(HostRuntime):
        def run(self, trial, samples):
            return [HostRuntime().run(trial, [sample])[0] for sample in samples]

    def build():
        return Counter(), torch.randn(3)

    assert run_case("portable", build).verdict == "pass"
    assert run_case(changed("portable", runner=Forgetful()), build).verdict == "mismatch"


def test_a_module_in_training_mode_is_tested_in_eval_mode(run_case):
    assert run_case("portable", lambda: (nn.Dropout(0.5).train(), torch.randn(50))).verdict == "pass"


def test_faults_of_the_case_are_invalid(run_case, module):
    broken = run_case("portable", lambda: (nn.Linear(4, 3), torch.randn(2, 5)))
    assert (broken.verdict, broken.stage) == ("invalid", "reference")
    assert "cannot be multiplied" in broken.message
    assert run_case("portable", lambda: (nn.ReLU(), -torch.rand(4))).verdict == "invalid"


def test_limits_missing_kernels_and_missing_data_are_unsupported(run_case, module, changed):
    limited = run_case(changed("portable", limits=[Limit("no linear", lambda t: "linear" in t.result.about)]), linear)
    assert (limited.verdict, limited.message) == ("unsupported", "no linear")
    no_kernel = run_case("portable", lambda: (module(lambda m, x: x.digamma()), torch.rand(3) + 1))
    assert no_kernel.verdict == "unsupported" and "digamma" in no_kernel.message

    def offline():
        raise Unavailable("no network")

    assert run_case("portable", offline).verdict == "unsupported"


def test_a_custom_operator_without_a_kernel_is_unsupported(run_case, module):
    def build():
        @torch.library.custom_op("etsuite_tests::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        twice.register_fake(torch.empty_like)
        return module(lambda m, x: twice(x)), torch.rand(3) + 1

    result = run_case("portable", build)
    assert result.verdict == "unsupported" and "etsuite_tests::twice" in result.message


def test_a_program_that_nothing_can_run_is_lowered(run_case, changed):
    result = run_case(changed("xnnpack", serialize=False), linear)
    assert (result.verdict, result.evidence, result.snr_db) == ("lowered", "none", None)


def test_an_error_gives_its_root_cause_and_not_the_pass_managers_wrapper(run_case, changed):
    def passes():
        from executorch.exir.pass_base import ExportPass

        class Faulty(ExportPass):
            def call(self, graph_module):
                raise KeyError("the real cause")

        return [Faulty()]

    result = run_case(changed("portable", passes=passes), linear)
    assert (result.verdict, result.stage, result.message) == ("error", "lower", "KeyError: 'the real cause'")


def test_strict_export_is_used_when_a_flow_asks(run_case, module, changed):
    def build():
        return module(lambda m, x: x + torch.compiler.is_dynamo_compiling()), torch.randn(3)

    assert run_case("portable", build).verdict == "pass"
    assert run_case(changed("portable", strict=True), build).verdict == "invalid"


def test_a_quantized_flow_shows_what_it_left_in_float(run_case, module):
    assert run_case("xnnpack_static_int8", linear).quantized_ops == 1
    left = run_case("xnnpack_static_int8", lambda: (module(lambda m, x: x.softmax(-1)), torch.randn(3, 5)))
    assert (left.verdict, left.quantized_ops, left.float_ops) == ("pass", 0, 1)
    assert left.snr_db > 100


def test_calibration_uses_the_cases_own_inputs(run_case):
    def build():
        return Subject(
            nn.Linear(4, 3), [(torch.randn(2, 4),)], calibration=[(torch.linspace(-50, 50, 800).view(-1, 4),)]
        )

    assert run_case("xnnpack_static_int8", build).input_quant[0].scale == pytest.approx(100 / 255, rel=0.05)


def test_artifacts_hold_a_program_that_gives_the_expected_outputs(run_case, tmp_path):
    from executorch.runtime import Runtime

    run_case("xnnpack", linear, id="../a/b", keep_artifacts=str(tmp_path))
    [folder] = (tmp_path / "xnnpack").iterdir()
    program = Runtime.get().load_program(folder / "program.pte")
    outputs = program.load_method("forward").execute(torch.load(folder / "inputs.pt")[0])
    torch.testing.assert_close(outputs, torch.load(folder / "expected.pt")[0])
