import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from etsuite.cases.case import Unavailable
from etsuite.operators import _opinfo_samples as samples
from etsuite.operators._opinfo import CASES

X = torch.arange(1.0, 7.0).reshape(2, 3)
# In a process of its own, since importing torch's database freezes torch.backends.
_BUILD = """
import torch
from etsuite.operators._opinfo import CASES

cases = {case.id: case for case in CASES}
first, again, second = (cases[f"opinfo.native_group_norm[{n}]"].build() for n in (0, 0, 1))
assert all(map(torch.equal, first.samples[0], again.samples[0]))
assert not torch.equal(first.samples[0][0], second.samples[0][0])
subject = cases["opinfo.sin[0]"].build()
assert torch.equal(subject.module(*subject.samples[0]), subject.samples[0][0].sin())
"""


def picked(monkeypatch: pytest.MonkeyPatch, op: Any, *calls: tuple[Any, ...], name: str = "op") -> list[Any]:
    """The outputs of the samples chosen from a database that holds only this operator."""
    given = [SimpleNamespace(input=first, args=tuple(rest), kwargs={}) for first, *rest in calls]
    monkeypatch.setattr(samples, "database", lambda: {name: SimpleNamespace(op=op, sample_inputs=lambda *_: given)})
    return [subject.module(*subject.samples[0]).tolist() for subject in samples.subjects(name)]


def test_there_are_300_operators_and_none_is_in_the_smoke_tier() -> None:
    cases = {case.id: case for case in CASES}
    assert len({name.partition("[")[0] for name in cases}) >= 300
    assert len(cases) <= 450
    assert {(case.smoke, case.tags) for case in cases.values()} == {(False, frozenset({"opinfo"}))}
    assert cases["opinfo.nn.functional.pad.constant[0]"].ops == ("pad",)


def test_samples_with_more_elements_and_arguments_come_first(monkeypatch: pytest.MonkeyPatch) -> None:
    assert picked(monkeypatch, torch.sum, (X[0], 0), (X,), (X, 1)) == [[6, 15], 21, 6]


@pytest.mark.parametrize(
    "op",
    [torch.rand_like, torch.zeros_like, torch.numel, torch.fft.fft, torch.Tensor.neg_, torch.acos],
    ids=["random", "all_zeros", "no_tensor", "complex", "mutating", "nan"],
)
def test_a_sample_that_would_prove_nothing_is_left_out(monkeypatch: pytest.MonkeyPatch, op: Any) -> None:
    assert picked(monkeypatch, op, (X,)) == []


def test_uninitialised_and_unexportable_samples_are_left_out(monkeypatch: pytest.MonkeyPatch) -> None:
    assert picked(monkeypatch, torch.neg, (X,), name="new_empty") == []
    assert picked(monkeypatch, lambda x: x if x.sum() > 0 else -x, (X,)) == []


def test_what_this_torch_lacks_is_unavailable(monkeypatch: pytest.MonkeyPatch) -> None:
    assert len(picked(monkeypatch, torch.neg, (X,))) == 1
    with pytest.raises(Unavailable, match="fewer than 2 usable samples of op"):
        samples.subject("op", 1)
    with pytest.raises(Unavailable, match="no float32 OpInfo named other"):
        samples.subject("other", 0)


def test_torchs_own_samples_build_the_same_every_time() -> None:
    pytest.importorskip("expecttest")
    built = subprocess.run([sys.executable, "-c", _BUILD], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
