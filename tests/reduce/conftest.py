import pickle
from types import SimpleNamespace

import pytest
import torch

from etsuite.cases.case import Case, Subject
from etsuite.flow.products import Traits
from etsuite.reduce.capture import SKETCH, send_sketch


class Of(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            plain = isinstance(part, torch.Tensor) and not isinstance(part, torch.nn.Parameter)
            self.register_buffer(name, part) if plain else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def sketch_of():
    """The sketch of `function(module, x)`, with each of `inputs` as a sample."""

    def make(function, *inputs, dynamic_shapes=None, **parts):
        module, samples = Of(function, **parts).eval(), [(x,) for x in inputs]
        attached = {}
        trial = SimpleNamespace(
            case=Case("case", Subject),
            flow=SimpleNamespace(quantize=False),
            subject=Subject(module, samples),
            float_program=torch.export.export(module, samples[0], dynamic_shapes=dynamic_shapes),
            traits=Traits(),
            attach=attached.__setitem__,
        )
        send_sketch(trial)
        return pickle.loads(pickle.dumps(attached[SKETCH]))

    torch.manual_seed(0)
    return make
