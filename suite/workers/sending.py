"""Pickles a job for a worker. `pickle.loads` reads it."""

import io
import marshal
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, reduce_more: Callable[[Any], Any] = lambda _: None) -> None:
        super().__init__(file)
        self._reduce_more = reduce_more

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return self._reduce_more(value) or super().reducer_override(value)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    if "torch" in sys.modules:
        from etsuite.workers.torch_pickling import WithHookIds, reduce_torch_value

        _Pickler(buffer, reduce_torch_value).dump(WithHookIds(value))
    else:  # the value holds nothing of torch's, and the import would take seconds
        _Pickler(buffer).dump(value)
    return buffer.getvalue()
