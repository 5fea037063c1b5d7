"""Pickles a job for a worker. `pickle.loads` reads it."""

import io
import sys
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    if "torch" not in sys.modules:  # then the value holds nothing of torch's, and the import would take seconds
        return bytes(cloudpickle.dumps(value))
    from etsuite.workers.torch_pickler import TorchPickler, WithHookIds

    buffer = io.BytesIO()
    TorchPickler(buffer).dump(WithHookIds(value))
    return buffer.getvalue()
