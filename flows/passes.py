"""Passes under test. Their output runs on ExecuTorch's own kernels."""

from typing import Any

from etsuite.flow.passes import pass_flow
from etsuite.flows._common import shipped_expectations, warm_up


def _decompose_batch_norm() -> Any:
    from etsuite.flows._batch_norm import DecomposeBatchNorm

    return DecomposeBatchNorm()


FLOWS = [
    pass_flow(
        "decompose_batch_norm",
        _decompose_batch_norm,
        removes=["aten._native_batch_norm_legit_no_training.default"],
        preload=warm_up,
        packages=["etsuite.flows._batch_norm"],
        expectations=shipped_expectations("decompose_batch_norm"),
        description="a pass that rewrites inference batch norm into arithmetic",
    )
]
