"""The flow. Listing flows imports this file, so torch and the backend are imported only inside its functions."""

from collections.abc import Sequence
from typing import Any, Literal

from etsuite import TestFlow


def make_partitioner() -> Any:
    from tinyvm.partitioner import TinyVmPartitioner

    return TinyVmPartitioner()


def call_delegate(delegate: Any, inputs: Sequence[Any]) -> list[Any]:
    import torch

    from tinyvm.machine import execute

    return [torch.from_numpy(array) for array in execute(delegate.processed_bytes, [x.numpy() for x in inputs])]


class Interpreter:
    evidence: Literal["reference"] = "reference"

    def unavailable(self, trial: Any) -> str | None:
        return None

    def run(self, trial: Any, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        from etsuite import run_in_eager

        return run_in_eager(trial, samples, call_delegate)


FLOWS = [
    TestFlow("tinyvm", backend="tinyvm", partitioner=make_partitioner, runner=Interpreter(), description="the example")
]
