"""A .pte that someone else built."""

import dataclasses
import functools
import shutil

import pytest
import torch

from etsuite import run_in_eager
from etsuite.pipeline.shipped.files import flaw_of
from etsuite.pipeline.shipped.stages import shipped_stages


def model(shape=(4, 64), bias=0.0, gain=1.0):
    torch.manual_seed(1)
    module = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Softplus())
    module[0].bias.data += bias
    module[0].weight.data *= gain
    return module, (torch.randn(shape),)


def linear(gain=1.0):
    module, inputs = model(gain=gain)
    return module[0], inputs


def few_inputs():
    """Its sums are too short to saturate, on any processor."""
    torch.manual_seed(1)
    return torch.nn.Linear(1, 16), (torch.randn(8, 1),)


@pytest.fixture(scope="module")
def built(run, tmp_path_factory):
    """Returns the .pte that a flow makes of a model, in a folder of its own."""

    @functools.cache
    def build(flow, source=model):
        folder = tmp_path_factory.mktemp("built")

        def keep(trial):
            (folder / "model.pte").write_bytes(trial.pte)
            for path in trial.workdir.glob("*.ptd"):
                (folder / "model.ptd").write_bytes(path.read_bytes())
            return {}

        build.results[flow] = run(flow, source, probe=keep)
        assert build.results[flow].verdict == "pass"
        return folder / "model.pte"

    build.results = {}
    return build


def test_it_is_described_run_and_judged(run, built):
    pte = built("xnnpack")
    result = run("xnnpack", model, stages=shipped_stages(pte))
    assert (result.verdict, result.backends, result.pte_bytes) == ("pass", ["XnnpackBackend"], pte.stat().st_size)
    assert result.cpu_ops and not result.unchecked
    assert run("xnnpack", lambda: model(bias=0.1), stages=shipped_stages(pte)).verdict == "mismatch"


def test_a_file_for_openvino_is_known_as_float_or_quantized(run, built):
    for flow, other in [("openvino", "openvino_int8"), ("openvino_int8", "openvino")]:
        stages = shipped_stages(built(flow, few_inputs))
        own = run(flow, few_inputs, stages=stages)
        assert own.verdict == "pass", own.message
        assert run(other, few_inputs, stages=stages).verdict == "invalid"


def test_without_the_quantized_graph_it_says_which_question_was_not_asked(run, built):
    stages = shipped_stages(built("xnnpack_static_int8"))
    result = run("xnnpack_static_int8", model, stages=stages)
    assert result.verdict == "pass" and "could not be asked" in result.unchecked[0]
    assert run("xnnpack_static_int8", lambda: model(bias=2.0), stages=stages).verdict == "mismatch"


def test_a_quantized_file_is_held_to_what_its_model_has_to_lose(run, built):
    result = run(
        "xnnpack_static_int8", lambda: linear(1.2), stages=shipped_stages(built("xnnpack_static_int8", linear))
    )
    assert (result.verdict, "quantizing that anew gives" in result.message) == ("mismatch", True)


@pytest.mark.parametrize(
    ("maker", "flow", "message"),
    [
        ("xnnpack", "xnnpack_static_int8", "model.pte is a float program, and"),
        ("xnnpack_static_int8", "xnnpack", "model.pte is quantized, and xnnpack is a float flow"),
        ("xnnpack", "portable", "model.pte is for XnnpackBackend, and portable delegates nothing"),
        ("portable", "xnnpack", "model.pte has no delegate, and xnnpack delegates to XnnpackBackend"),
        ("xnnpack", "arm_tosa_fp", "model.pte is for XnnpackBackend, and arm_tosa_fp delegates to TOSABackend"),
        ("arm_tosa_fp", "arm_tosa_int", "model.pte is for TOSA FP, and arm_tosa_int is for TOSA INT"),
        ("arm_ethos_u55", "arm_ethos_u85", "model.pte is for Ethos-U55, and arm_ethos_u85 is for Ethos-U85"),
        ("arm_ethos_u55", "arm_ethos_u55_a16w8", "model.pte has 8-bit activations, and"),
    ],
)
def test_a_file_of_another_kind_than_the_flow_makes_is_refused(run, built, maker, flow, message):
    result = run(flow, linear, stages=shipped_stages(built(maker, linear)))
    assert (result.verdict, result.fails_run, result.message[: len(message)]) == ("invalid", True, message)


def test_a_quantized_flow_that_cannot_read_its_delegates_trusts_no_file(run, built, registry):
    flow = dataclasses.replace(registry.flows["xnnpack_static_int8_per_channel"], read_delegates=None)
    result = run(flow, linear, stages=shipped_stages(built("xnnpack", linear)))
    assert (result.verdict, "cannot tell" in result.message) == ("invalid", True)


def test_a_runner_that_evaluates_the_graph_cannot_pass_a_file(run, built, registry):
    class Eager:
        evidence = "reference"

        def unavailable(self, trial):
            return None

        def run(self, trial, samples):
            return run_in_eager(trial, samples, call_delegate=None)

    flow = dataclasses.replace(registry.flows["xnnpack"], runner=Eager())
    assert run(flow, model, stages=shipped_stages(built("xnnpack"))).verdict == "lowered"


@pytest.mark.parametrize(
    ("maker", "flow", "macs"),
    [
        ("arm_ethos_u55+macs=32", "arm_ethos_u55", 32),
        ("arm_ethos_u65+memory_mode=Sram_Only", "arm_ethos_u65", 256),
        ("arm_ethos_u85+macs=1024+memory_mode=Dedicated_Sram_384KB", "arm_ethos_u85", 1024),
    ],
)
def test_an_ethos_u_file_runs_on_the_emulator_with_its_own_macs_and_memory(run, built, maker, flow, macs):
    result = run(flow, linear, stages=shipped_stages(built(maker, linear)))
    assert (result.verdict, result.evidence, result.metrics["macs"]) == ("pass", "emulator", macs)
    by_vela = built.results[maker].metrics
    for name in ("vela_sram_bytes", "vela_flash_bytes"):
        assert result.metrics[name] == by_vela[name]


def test_a_damaged_ethos_u_blob_is_the_files_fault(run, built, tmp_path):
    (pte := tmp_path / "model.pte").write_bytes(built("arm_ethos_u55", linear).read_bytes().replace(b"COP1", b"COP7"))
    result = run("arm_ethos_u55", linear, stages=shipped_stages(pte))
    assert (result.verdict, result.message[:19]) == ("invalid", "the blob is damaged")


def test_its_weights_are_found_beside_it_and_missed_by_name(run, built, tmp_path):
    pte = built("xnnpack_external_weights")
    assert run("xnnpack", model, stages=shipped_stages(pte)).verdict == "pass"
    alone = shutil.copy(pte, tmp_path / "alone.pte")
    result = run("xnnpack", model, stages=shipped_stages(alone))
    assert result.fails_run and "keeps its weights in a .ptd file" in result.message

    (tmp_path / "empty.ptd").touch()
    shutil.copy(pte.with_suffix(".ptd"), tmp_path / "weights.ptd")
    assert run("xnnpack", model, stages=shipped_stages(alone)).verdict == "pass"


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_ptd_that_it_does_not_need_is_left_alone(run, built, tmp_path, is_whole):
    pte = shutil.copy(built("xnnpack"), tmp_path / "model.pte")
    stray = built("xnnpack_external_weights").with_suffix(".ptd").read_bytes()
    pte.with_suffix(".ptd").write_bytes(stray if is_whole else stray[:100])
    assert run("xnnpack", model, stages=shipped_stages(pte)).verdict == "pass"


def test_inputs_that_do_not_fit_are_named(run, built):
    result = run("xnnpack", lambda: model((5, 64)), stages=shipped_stages(built("xnnpack")))
    assert result.fails_run
    assert (
        result.message == "input 0 of model.pte is torch.float32 [4, 64], and the reference gives torch.float32 [5, 64]"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-1], "is cut short"),
        (lambda whole: whole[:20], "is cut short"),
        (lambda whole: b"", "is empty"),
        (lambda whole: b"PK\x03\x04 a zip file, such as a .pt2", "is not a .pte file"),
    ],
)
def test_a_damaged_file_shows_in_its_first_bytes(built, tmp_path, damage, message):
    (path := tmp_path / "model.pte").write_bytes(damage(built("xnnpack").read_bytes()))
    assert message in flaw_of(path, ".pte")
