"""Pickles a job for a worker."""

import io
import pkgutil
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """Sends `torch.ops` and what lies under it by name: none of it can be pickled."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ == "torch._ops":
            if kind.__name__ == "_Ops":
                return pkgutil.resolve_name, ("torch:ops",)
            if kind.__name__ in ("_OpNamespace", "OpOverloadPacket", "OpOverload"):
                return pkgutil.resolve_name, (f"torch:ops.{value.name if kind.__name__ == '_OpNamespace' else value}",)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
