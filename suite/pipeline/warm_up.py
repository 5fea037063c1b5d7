"""Does a backend's first-use work once, in the process that workers are forked from."""

from collections.abc import Callable

import torch

from etsuite.cases.case import Case, Subject
from etsuite.flow.definition import TestFlow
from etsuite.pipeline.execute import execute
from etsuite.pipeline.job import DEFAULT_STAGES, Job


def lower_tiny_model(flow: TestFlow) -> None:
    _lower(flow, lambda: Subject(torch.nn.Linear(2, 2), [(torch.randn(2, 2),)]))


def _lower(flow: TestFlow, build: Callable[[], Subject]) -> None:
    """Lower and serialize, but do not run: a process that has run a program may not be safe to fork."""
    execute(Job(Case("warm_up", build), flow, stages=DEFAULT_STAGES[:-2]))


class _Decomposed(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        resized = torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
        return torch.nn.functional.scaled_dot_product_attention(resized, resized, resized)


def warm_up_core() -> None:
    """torch imports and builds much of itself on first use. Backends export their own patterns, often strictly."""
    flow = TestFlow("core", backend="core", strict=True)
    lower_tiny_model(flow)
    _lower(flow, lambda: Subject(_Decomposed(), [(torch.randn(1, 2, 3, 4),)]))
