import pytest
import torch
from torch import nn

from etsuite.models._architecture import Architecture, Span
from etsuite.models._initialise import initialise
from etsuite.models._liveness import check_alive


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(*, batch=1):
    return (torch.randn(batch, 16, 8, 8),)


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (lambda x: x * 1e-6, "RMS of"),
        (lambda x: x * 1e6, "RMS of"),
        (lambda x: x * torch.nan, "RMS of nan"),
        (lambda x: 1 + x / 1000, "ignores its input"),
        (lambda x: torch.sin(100 * x), "chaotic"),
    ],
)
def test_a_useless_model_is_refused(model, complaint):
    with pytest.raises(ValueError, match=complaint):
        check_alive(model, draw(), draw())


def test_initialising_revives_a_deep_network():
    layers = [(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(20)]
    model = nn.Sequential(*(layer for group in layers for layer in group)).eval()
    assert model(*draw()).abs().max() < 1e-4

    initialise(model, draw(batch=4))

    output, other = model(*draw()), model(*draw())
    assert 0.5 < output.std() < 2
    assert (output - other).std() > 0.5


def test_building_a_dead_architecture_fails():
    dead = Architecture("dead", lambda: nn.Threshold(100, 0), draw, spans={"batch": Span(1)}, axes=[{0: "batch"}])
    static, dynamic = dead
    for case in (static, dynamic):
        with pytest.raises(ValueError, match="RMS of 0"):
            case.build()
