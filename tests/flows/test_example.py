"""The example backend, without installing it. CI installs it too."""

import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def tinyvm(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "tinyvm" / "src")
    return importlib.import_module("tinyvm.flow").FLOWS[0]


def test_it_is_credited_with_the_operators_that_it_has(run, function, tinyvm):
    def build():
        return function(lambda x, y: (x @ y - x).sigmoid() * y.tanh()), (torch.randn(4, 4), torch.randn(4, 4))

    result = run(tinyvm, build)
    assert (result.verdict, result.evidence) == ("pass", "reference")
    assert (result.credited, result.runner) == (["matmul", "mul", "sigmoid", "sub"], "tinyvm's interpreter")
    assert (list(result.cpu_ops), result.eager_ops) == (["aten.tanh.default"], [])


def test_it_leaves_an_add_with_alpha(run, function, tinyvm):
    result = run(tinyvm, lambda: (function(lambda x: torch.add(x, x, alpha=2)), (torch.randn(4),)))
    assert result.verdict == "fallback"
