"""pytest test_tinyvm_cases.py --flow tinyvm"""

from typing import Any

import torch

from etsuite.cases import call, cases, tensor, weight


@cases(op=["mm", "add", "relu"], rows=[1, 5])
def dense_layer(rows: int) -> Any:
    return call(lambda x, w, b: torch.relu(x @ w + b), tensor(rows, 8), weight(8, 4), weight(4))


@cases(op=["sigmoid", "mul", "tanh"])
def gate() -> Any:
    """tinyvm has no tanh: the result lists it as left on the CPU, and does not credit it."""
    return call(lambda x, y: torch.sigmoid(x) * torch.tanh(y), tensor(3, 4), tensor(3, 4))
