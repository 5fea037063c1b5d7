"""Small costs of tracing, which every export and every pass pays again."""

import functools
import traceback
from typing import Any

import torch

from . import Shortcut

_PURE = ("quantize_per_tensor", "dequantize_per_tensor", "quantize_per_channel", "dequantize_per_channel")


def _cache_quantize_shapes() -> None:
    """Fake tensors remember the output shapes of built-in operators only, since another's rule might keep state."""
    from torch._subclasses.fake_tensor import FakeTensorMode, _BypassDispatchCache

    stock = FakeTensorMode._validate_cache_key
    pure = {f"quantized_decomposed::{name}" for name in _PURE}

    @functools.wraps(stock)
    def validate(self: Any, func: Any, args: Any, kwargs: Any) -> None:
        try:
            stock(self, func, args, kwargs)
        except _BypassDispatchCache as bypass:
            if bypass.reason != "non-builtin" or func.name() not in pure:
                raise

    FakeTensorMode._validate_cache_key = validate  # type: ignore[method-assign]


def _share_empty_rng_state() -> None:
    """Each trace marks its random state as unset with a dozen new empty tensors, all made through the tracer."""
    from torch._decomp.decompositions_for_rng import PhiloxState

    unset = torch.tensor(())

    def reset(self: Any) -> None:
        self.seed = self.base_offset = unset
        self.relative_offset, self.offset_advanced_at_least_once = 0, False

    PhiloxState.reset = reset  # type: ignore[method-assign]


def _remember_frames() -> None:
    """Each traced node gets the whole Python stack, and the text of every line in it is looked up anew."""
    from torch.utils import _traceback

    summary = functools.lru_cache(maxsize=2**14)(traceback.FrameSummary)

    def extract(tb: Any, skip: int) -> traceback.StackSummary:
        return traceback.StackSummary(summary(f["filename"], f["line"], f["name"]) for f in reversed(tb[skip:]))

    _traceback._extract_symbolized_tb = extract


SHORTCUTS = (
    Shortcut(
        "quantize_shapes",
        _cache_quantize_shapes,
        (
            "torch._subclasses.fake_tensor:FakeTensorMode._validate_cache_key",
            *(f"torch.ao.quantization.fx._decomposed:{name}_meta" for name in _PURE),
        ),
    ),
    Shortcut("empty_rng_state", _share_empty_rng_state, ("torch._decomp.decompositions_for_rng:PhiloxState",)),
    Shortcut("stack_frames", _remember_frames, ("torch.utils._traceback:_extract_symbolized_tb",)),
)
