import pytest
import torch


class Lambda(torch.nn.Module):
    """`function` gets the module itself and then the inputs. Tensors among `parts` become plain attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(scope="session")
def module():
    import sys

    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return Lambda
