"""Prepares a process to run cases, be it a worker or pytest's own."""

import functools
import os
import sysconfig


def search_path() -> str:
    """A backend's compilers are in the environment's bin, which need not be on PATH."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


@functools.cache  # a zygote that `etsuite watch` forks has done it already
def load(stock: bool, quantized: bool) -> list[str]:
    """Import torch and ExecuTorch. Returns the names of the shortcuts that were installed."""
    import torch

    # In this order: the other way round, a delegate has been seen to return a number for log(NaN).
    import executorch.runtime  # isort: skip
    import executorch.kernels.quantized  # noqa: F401  # isort: skip

    from etsuite import shortcuts

    torch.set_num_threads(1)
    active = [] if stock else shortcuts.install(quantized)
    import etsuite.pipeline.execute  # noqa: F401

    return active


def limit_runtime_to_one_thread() -> None:
    """ExecuTorch's thread pool ignores OMP_NUM_THREADS. This starts the pool, so it comes after any fork."""
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(1)
