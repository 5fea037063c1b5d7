"""Programs as users lower and call them: with no config, with keyword arguments, and through several methods."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from etsuite.cases.case import Case, Subject
from etsuite.cases.keywords import Keywords
from etsuite.cases.values import signed
from etsuite.operators._smoke import SMOKE

_WIDTH, _CONTEXT, _PROMPT = 8, 6, 3


def _draw(*shape: int) -> Tensor:
    return signed.draw(shape, torch.float32)


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(_WIDTH, 5)

    def forward(self, x: Tensor, unused: Tensor | None = None, *, shift: Tensor, gate: Tensor) -> Tensor:
        return self.project(x) * gate - shift


def _keywords(dynamic: bool) -> Subject:
    # Not in the signature's order, and of one shape: a runtime that took them in that order would still run.
    samples = [(_draw(3, _WIDTH), Keywords(gate=_draw(3, 5), shift=_draw(3, 5))) for _ in range(2)]
    rows = {0: torch.export.Dim("rows", min=2, max=6)}
    return Subject(Gated(), samples, dynamic_shapes=dict.fromkeys(("x", "gate", "shift"), rows) if dynamic else None)


class Attender(nn.Module):
    """`prefill` fills the start of a cache, and each `decode` adds a row and attends to all."""

    keys: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(_WIDTH, _WIDTH)
        self.register_buffer("keys", torch.zeros(_CONTEXT, _WIDTH))

    def prefill(self, prompt: Tensor) -> Tensor:
        self.keys.copy_(torch.cat([self.project(prompt), torch.zeros(_CONTEXT - _PROMPT, _WIDTH)]))
        return prompt.tanh()  # which does not show what was stored

    def decode(self, token: Tensor, slot: Tensor) -> Tensor:
        self.keys.add_(slot * self.project(token))
        return self.look_up(token)

    def look_up(self, token: Tensor) -> Tensor:
        return (token @ self.keys.T / 4).softmax(-1) @ self.keys


def _attending(*methods: str) -> Subject:
    slots = iter(torch.eye(_CONTEXT)[_PROMPT:, :, None])
    arguments = {
        "prefill": lambda: (_draw(_PROMPT, _WIDTH),),
        "decode": lambda: (_draw(1, _WIDTH), next(slots).clone()),
        "look_up": lambda: (_draw(1, _WIDTH),),
    }
    return Subject(Attender(), [arguments[method]() for method in methods], methods=methods)


class Tally(nn.Module):
    """The buffer starts with the bytes of the bias, and a serializer stores equal bytes once."""

    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(_WIDTH), requires_grad=False)
        self.register_buffer("total", torch.zeros(_WIDTH))

    def count(self, x: Tensor) -> Tensor:
        self.total.copy_(self.total + x + self.bias)
        return x.tanh()

    def scale(self, x: Tensor) -> Tensor:
        self.total.copy_(self.total * x)
        return self.total + x


def _tallying() -> Subject:
    return Subject(Tally(), [(_draw(_WIDTH),), (_draw(_WIDTH),)], methods=["count", "scale"])


class Autoencoder(nn.Module):
    """Both methods use the one weight."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(_WIDTH, 5)

    def encode(self, x: Tensor) -> Tensor:
        return self.encoder(x).relu()

    def decode(self, code: Tensor) -> Tensor:
        return (code @ self.encoder.weight).sigmoid()


def _autoencoding(dynamic: bool) -> Subject:
    module, inputs = Autoencoder(), [_draw(rows, _WIDTH) for rows in ((3, 6) if dynamic else (3, 3))]
    samples = [(value,) for x in inputs for value in (x, module.encode(x).detach())]
    rows = ({0: torch.export.Dim("rows", min=2, max=6)},)
    shapes = {"encode": rows, "decode": rows} if dynamic else None
    return Subject(module, samples, methods=["encode", "decode"] * 2, dynamic_shapes=shapes)


def _with_checked_ir() -> Subject:
    """A user who passes no config has the IR checked, in the backend's passes too. Every other case turns that off."""
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 5)
    return Subject(nn.Sequential(*layers), [(_draw(1, 3, 6, 8),) for _ in range(2)], checks_ir=True)


def _case(case_id: str, build: Callable[[], Subject], ops: str, tags: str = "") -> Case:
    return Case(case_id, build, ops=tuple(ops.split()), tags=frozenset(tags.split()), smoke=case_id in SMOKE)


_ATTENTION, _CODING = "linear matmul softmax copy", "linear relu matmul sigmoid"
keywords = _case("keywords[out_of_order]", partial(_keywords, False), "linear mul sub")
dynamic_keywords = _case("keywords[dynamic_batch]", partial(_keywords, True), "linear mul sub", "dynamic")
checked_ir = _case("default_config[network]", _with_checked_ir, "conv2d convolution relu max_pool2d linear", "chain")
prefill_decode = _case(
    "methods[prefill_decode]", partial(_attending, "prefill", "decode", "decode"), _ATTENTION, "methods state"
)
second_prompt = _case(
    "methods[second_prompt]", partial(_attending, "prefill", "decode", "prefill", "decode"), _ATTENTION, "methods state"
)
only_read = _case("methods[state_only_read]", partial(_attending, "prefill", "look_up"), _ATTENTION, "methods state")
like_a_weight = _case("methods[state_like_a_weight]", _tallying, "add mul tanh copy", "methods state")
encoder_decoder = _case("methods[encoder_decoder]", partial(_autoencoding, False), _CODING, "methods shared")
dynamic_coding = _case("methods[dynamic_batch]", partial(_autoencoding, True), _CODING, "methods shared dynamic")
