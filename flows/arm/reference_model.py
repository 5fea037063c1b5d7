"""The TOSA reference model, as the model of a delegate."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

from etsuite.steps.delegate_models import Delegate, Execute, in_memory_order, tensor_from_bytes


def load_tosa(delegate: Delegate) -> Execute:
    """Load a delegate whose bytes are a TOSA graph."""
    return partial(execute_tosa, delegate.processed_bytes)


def execute_tosa(graph: bytes, arguments: Sequence[Any]) -> list[Any]:
    """Return the outputs of a TOSA graph. `arguments` holds its inputs, and then a blank tensor for each output."""
    inputs, outputs = count_tensors(graph)
    if inputs + outputs != len(arguments):
        raise RuntimeError(
            f"the TOSA graph has {inputs} inputs and {outputs} outputs, and the delegate has {len(arguments)} in all"
        )
    arrays = run_reference_model(graph, arguments[:inputs])
    return [_to_tensor(array, blank) for array, blank in zip(arrays, arguments[inputs:], strict=True)]


def count_tensors(graph: bytes) -> tuple[int, int]:
    """Return how many inputs and outputs a TOSA graph has."""
    from tosa.TosaGraph import TosaGraph

    block = TosaGraph.GetRootAs(graph).Regions(0).Blocks(0)
    return block.InputsLength(), block.OutputsLength()


def run_reference_model(graph: bytes, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of a TOSA graph, as arrays."""
    import tosa_reference_model as model

    given = [_to_array(value) for value in inputs]
    try:
        # For each complaint the model starts gdb on this process, if it finds one. That takes half a minute.
        with mock.patch.dict(os.environ, PATH=os.devnull):
            arrays, status = model.run(graph, given, initialize_variable_tensor_from_numpy=True)
    except ValueError as error:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {error}") from None
    if status != model.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {status.name}")
    return list(arrays)


def _to_array(value: Any) -> Any:
    """The reference model takes a tensor as it lies in memory, and bfloat16 as its bits."""
    import torch

    tensor = in_memory_order(torch.as_tensor(value))
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _to_tensor(array: Any, like: Any) -> Any:
    """Read the bytes as the runtime would: with the type, shape and dimension order that the program declares."""
    if array.nbytes != like.nbytes:
        declared = f"{like.dtype} {list(like.shape)}"
        raise RuntimeError(f"the TOSA graph returns {array.dtype} {list(array.shape)} for an output of {declared}")
    return tensor_from_bytes(array.tobytes(), like.dtype, like.shape, like.dim_order())
