"""A histogram observer looks for its range by indexing a tensor one element at a time, thousands of times."""

import types
from typing import Any

import numpy
import torch

from . import Shortcut


def on_arrays(search: Any) -> Any:
    """The same code, with its running sum held in NumPy, which compares with a Python float as torch does."""

    def cumsum(tensor: torch.Tensor, dim: int) -> Any:
        total = torch.cumsum(tensor, dim)
        return total.detach().numpy() if total.dtype == torch.float32 else total

    shim = types.SimpleNamespace(sum=torch.sum, cumsum=cumsum)
    return types.FunctionType(search.__code__, search.__globals__ | {"torch": shim}, search.__name__)


def _search_on_arrays() -> None:
    from torchao.quantization.pt2e.observer import HistogramObserver

    HistogramObserver._non_linear_param_search = on_arrays(HistogramObserver._non_linear_param_search)


_SEARCH = "torchao.quantization.pt2e.observer:HistogramObserver._non_linear_param_search"
# NumPy 1 would compare in float64.
SHORTCUTS = (Shortcut("histogram_search", _search_on_arrays, (_SEARCH,)),) * (not numpy.__version__.startswith("1."))
