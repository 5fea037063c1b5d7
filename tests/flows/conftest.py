import dataclasses
import sys

import cloudpickle
import pytest
import torch
from torch import nn

from etsuite.pipeline.job import DEFAULT_STAGES

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# Starting a worker costs more than most of these tests, so backends that do not disturb one another share one.
_WORKERS = {"arm": "arm", "cortex_m": "arm", "upstream:arm": "arm", "openvino": "openvino"}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


MODELS = {
    "add": lambda: (Function(torch.add), (torch.rand(4, 8), 3 * torch.rand(4, 8) + 1)),
    "atan2": lambda: (Function(torch.atan2), (torch.randn(4, 8), torch.rand(4, 8) + 1)),
    "conv": lambda: (nn.Conv2d(3, 4, 3), (torch.randn(1, 3, 8, 8),)),
    "depthwise": lambda: (nn.Conv2d(8, 8, 3, groups=8), (torch.randn(1, 8, 8, 8),)),
    "linear": lambda: (nn.Linear(64, 16), (torch.randn(4, 64),)),
    "lost_output": lambda: (
        nn.Sequential(nn.Conv2d(6, 8, 3), Function(lambda y: (y, nn.functional.adaptive_avg_pool2d(y, 1)))),
        (torch.randn(1, 6, 4, 6),),
    ),
    "add_and_topk": lambda: (Function(lambda x, y: (x + y, x.topk(2).values)), (torch.rand(4, 8), torch.rand(4, 8))),
}


@pytest.fixture
def function():
    """Makes a module of a function."""
    return Function


@pytest.fixture(scope="session")
def run(run_case, pool, registry):
    """`run_case` without the warm-up of a backend's every flow.

    `model` may be a name in MODELS. `probe` gets the trial before the run stage, and returns numbers for the metrics.
    """

    def run(flow, model, probe=None, **fields):
        flow = registry.select([flow])[0] if isinstance(flow, str) else flow
        worker = _WORKERS.get(flow.backend, "host")
        env = flow.env if worker == "openvino" or "vgf" in flow.name else dict
        flow = dataclasses.replace(flow, backend=f"tests/flows:{worker}", env=env, preload=None)
        # The first flow to reach a worker decides whether it has the quantizers' shortcuts.
        pool.supervisor(dataclasses.replace(flow, quantizer=object), stock=False)
        if probe:
            record = ("probe", lambda trial: trial.result.metrics.update(probe(trial)))
            fields["stages"] = (*DEFAULT_STAGES[:-2], record, *DEFAULT_STAGES[-2:])
        return run_case(flow, MODELS[model] if isinstance(model, str) else model, **fields)

    return run
