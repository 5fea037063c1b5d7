"""ExecuTorch's own CPU kernels, with no delegate. The wheel puts its optimized kernels before the portable ones."""

from etsuite.flow.definition import TestFlow
from etsuite.flows._common import shipped_expectations, warm_up

FLOWS = [
    TestFlow(
        "portable",
        backend="portable",
        preload=warm_up,
        expectations=shipped_expectations("portable"),
        description="ExecuTorch's CPU kernels",
    )
]
