import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from etsuite import shortcuts
from etsuite.cases.catalogue import built_in_cases
from etsuite.pipeline.job import Job
from etsuite.shortcuts import Shortcut
from etsuite.shortcuts.observers import on_arrays


def test_every_shortcut_knows_the_installed_code():
    for shortcut in shortcuts.shortcuts(quantized=True):
        assert shortcut.fingerprint() in shortcuts.KNOWN[shortcut.name], shortcut.name


def test_a_shortcut_stays_off_when_its_code_has_changed_or_gone():
    recompile = torch.fx.GraphModule.recompile
    assert shortcuts.install(quantized=True, known=dict.fromkeys(shortcuts.KNOWN, ("another",))) == []
    assert torch.fx.GraphModule.recompile is recompile
    assert Shortcut("gone", list, ("torch.fx:NoSuchThing",)).fingerprint() is None


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3000), st.integers(1, 3), st.integers(0, 10_000))
def test_the_histogram_search_finds_the_same_range(size, power, seed):
    from torchao.quantization.pt2e.observer import HistogramObserver

    observer = HistogramObserver()
    observer(torch.randn(size, generator=torch.Generator().manual_seed(seed)) ** power)
    assert on_arrays(HistogramObserver._non_linear_param_search)(observer) == observer._non_linear_param_search()


def test_a_composite_operator_that_is_registered_late_is_decomposed(run_case, module):
    def build():
        library = torch.library.Library("late", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CompositeImplicitAutograd")
        torch._late_library = library  # the operator lasts as long as its library
        return module(lambda m, x: torch.ops.late.twice(x)), torch.randn(3)

    run_case("portable", lambda: (torch.nn.Tanh(), torch.randn(3)))
    result = run_case("portable", build)
    assert (result.verdict, result.cpu_ops) == ("pass", {"aten.add.Tensor": 1})


@pytest.mark.parametrize("flow", ["portable", "xnnpack", "xnnpack_static_int8_per_channel", "arm_tosa_int"])
def test_verdicts_and_programs_are_the_same_without_the_shortcuts(flow, pool, registry):
    smoke = sorted((case for case in built_in_cases() if case.smoke), key=lambda case: case.id)
    for operator in ("add", "conv2d", "linear"):
        job = Job(next(case for case in smoke if case.id.startswith(f"{operator}[")), registry.flows[flow])
        quick, stock = pool.run_once(job), pool.run_once(job, stock=True)
        assert quick.pte_sha256
        assert (quick.verdict, quick.pte_sha256) == (stock.verdict, stock.pte_sha256)
    assert set(pool.supervisor(job.flow, False).shortcuts) >= {"lazy_codegen", "composite_listing"}
    assert pool.supervisor(job.flow, True).shortcuts == []
