"""Keyword arguments, several methods and external weights, on real backends."""

import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from etsuite import CommandRunner, Subject
from etsuite.cases.given import given_subject
from etsuite.flows.xnnpack import xnnpack_flow
from etsuite.operators import calling
from etsuite.pipeline.job import DEFAULT_STAGES
from etsuite.steps.lowering import lower_program

RUN_PTE = str(Path(__file__).parents[2] / "examples" / "run_pte.py")


@pytest.mark.parametrize("flow", ["xnnpack", "xnnpack_static_int8"])
def test_keywords_reach_the_program_by_name(run, flow):
    def build():
        x, gate, shift = torch.randn(3, 8), torch.randn(3, 5), torch.randn(3, 5)
        return given_subject(calling.Gated(), (x,), kwargs={"gate": gate, "shift": shift})

    result = run(flow, build)
    assert (result.verdict, result.shapes[0]) == ("pass", [[3, 8], [3, 5], [3, 5]]), result.message


def test_only_the_default_config_case_has_its_ir_checked(run):
    """A backend pass that leaves invalid IR fails every user who passes no config."""

    def lower(program, partitioner, compile_config):
        if compile_config and compile_config._check_ir_validity:
            raise RuntimeError("the IR is checked")
        return lower_program(program, partitioner)

    flow = xnnpack_flow("checked", steps={"lower": lower})
    assert "the IR is checked" in run(flow, calling.checked_ir.build).message
    assert run(flow, calling.keywords.build).verdict == "pass"


def test_a_hugging_face_output_needs_no_wrapper(run):
    pytest.importorskip("transformers")

    def build():
        from transformers.modeling_outputs import BaseModelOutput

        class Encoder(torch.nn.Linear):
            def forward(self, x):
                return BaseModelOutput(last_hidden_state=super().forward(x), hidden_states=(x.relu(),))

        return Encoder(4, 3), (torch.randn(2, 4),)

    assert run("xnnpack", build).verdict == "pass"


@pytest.mark.parametrize("flow", ["xnnpack", "xnnpack_static_int8"])
def test_decode_reads_the_cache_that_prefill_wrote(run, flow):
    result = run(flow, calling.prefill_decode.build)
    assert (result.verdict, result.evidence) == ("pass", "runtime"), result.message


def test_a_wrong_value_in_the_state_that_prefill_leaves_is_caught_in_decode(run):
    def plant(trial):
        """One weight of what prefill stores. Its own output does not depend on that."""
        program = trial.exported.methods["prefill"]
        (name,) = [name for name in program.state_dict if name.endswith("project.bias")]
        wrong = program.state_dict[name].detach().clone()
        wrong[2] += 0.01
        program.state_dict[name] = torch.nn.Parameter(wrong)

    stages = (*DEFAULT_STAGES[:4], ("plant", plant), *DEFAULT_STAGES[4:])
    result = run("xnnpack", calling.prefill_decode.build, stages=stages)
    assert result.verdict in ("mismatch", "imprecise") and result.output in (1, 2)
    assert "decode" in result.message


def test_a_buffer_that_is_also_held_elsewhere_stays_one_tensor(run):
    """As the static cache of transformers is."""

    def build():
        class Counter(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.held = [torch.zeros(3)]
                self.register_buffer("total", self.held[0])

            def forward(self, x):
                return self.held[0].add_(x) * x

        return Subject(Counter(), [(torch.randn(3),)], strict=True)

    result = run("xnnpack", build)
    assert (result.verdict, len(result.shapes)) == ("pass", 3), result.message


def test_a_flow_that_cannot_take_several_methods_says_so(run):
    result = run("xnnpack_static_int8_quantized_io", calling.encoder_decoder.build)
    assert (result.verdict, "one method" in result.message) == ("unsupported", True)


@pytest.mark.parametrize("command", [None, [sys.executable, RUN_PTE, "{program}", "{output}", "{data}"]])
def test_external_weights_are_outside_the_program(run, registry, command):
    flow = registry.flows["xnnpack_external_weights"]
    flow = dataclasses.replace(flow, runner=CommandRunner(command)) if command else flow
    result = run(flow, "linear")
    assert result.verdict == "pass", result.message
    assert result.pte_bytes < 64 * 16 * 4


def test_a_runner_needs_only_a_step(run, registry):
    def step(pte, samples, calls):
        from etsuite.steps.running import run_pte

        return run_pte(pte, samples, calls=calls)

    runner = SimpleNamespace(evidence="device", unavailable=lambda trial: None, step=step)
    flow = dataclasses.replace(registry.flows["xnnpack"], runner=runner, several_methods=True)
    result = run(flow, calling.encoder_decoder.build)
    assert (result.verdict, result.evidence) == ("pass", "device"), result.message
    with pytest.raises(TypeError, match="needs a step or a run method"):
        dataclasses.replace(flow, runner=SimpleNamespace(evidence="device"))
