"""The flow. Listing flows imports this file, so torch and the backend are imported only inside its functions."""

from collections.abc import Callable
from typing import Any

from etsuite import Delegate, DelegateModel, TestFlow


def make_partitioner() -> Any:
    from tinyvm.partitioner import TinyVmPartitioner

    return TinyVmPartitioner()


def load(delegate: Delegate) -> Callable[[list[Any]], list[Any]]:
    """Return the function that executes a delegate. It gets the inputs, and then a blank tensor for each output."""
    import torch

    from tinyvm.machine import execute

    def run(arguments: list[Any]) -> list[Any]:
        results = execute(delegate.processed_bytes, [tensor.numpy() for tensor in arguments])
        return [torch.from_numpy(array) for array in results]

    return run


RUNNER = DelegateModel("TinyVmBackend", load, name="tinyvm's interpreter")
FLOWS = [TestFlow("tinyvm", backend="tinyvm", partitioner=make_partitioner, runner=RUNNER, description="the example")]
