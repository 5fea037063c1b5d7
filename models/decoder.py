"""A small language model that keeps its keys and values in buffers from one call to the next."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from etsuite.cases.case import Case, Subject
from etsuite.models._initialise import initialise
from etsuite.models._liveness import check_alive

_VOCABULARY = 256
_WIDTH = 64
_HEADS = 4
_CONTEXT = 16


class CachedAttention(nn.Module):
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.project_in = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.project_out = nn.Linear(_WIDTH, _WIDTH)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, _HEADS, _CONTEXT, _WIDTH // _HEADS))

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project_in(hidden).unflatten(-1, (3 * _HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        self.keys[:, :, positions] = key
        self.values[:, :, positions] = value
        visible = torch.arange(_CONTEXT) <= positions[:, None]
        attended = nn.functional.scaled_dot_product_attention(query, self.keys, self.values, attn_mask=visible)
        return self.project_out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(_WIDTH, eps=1e-5)
        self.attention = CachedAttention()
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(_WIDTH, eps=1e-5), nn.Linear(_WIDTH, 4 * _WIDTH), nn.SiLU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attention(self.norm(hidden), positions)
        return hidden + self.feed_forward(hidden)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_table = nn.Embedding(_VOCABULARY, _WIDTH)
        self.position_table = nn.Embedding(_CONTEXT, _WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.RMSNorm(_WIDTH, eps=1e-5), nn.Linear(_WIDTH, _VOCABULARY))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        hidden = self.token_table(tokens) + self.position_table(positions)
        for block in self.blocks:
            hidden = block(hidden, positions)
        return self.head(hidden)


def _build(lengths: Sequence[int]) -> Subject:
    """One call for each of `lengths`, which takes that many further tokens of one text."""
    # ExecuTorch 1.6.0 cannot serialize a write to a buffer that needs a gradient. `state[recurrent]` shows that.
    module = Decoder().eval().requires_grad_(False)
    text, other = torch.randperm(_VOCABULARY)[: 2 * _CONTEXT].view(2, 1, _CONTEXT)
    positions = torch.arange(_CONTEXT)
    initialise(module, (other, positions))
    check_alive(module, (text, positions), (other, positions))
    for cache in module.buffers():
        cache.zero_()

    samples = [(text[:, span], span.clone()) for span in torch.arange(sum(lengths)).split(list(lengths))]
    if len(set(lengths)) == 1:
        return Subject(module, samples)
    length = torch.export.Dim("length", min=min(lengths), max=max(lengths))
    return Subject(module, samples, dynamic_shapes=({1: length}, {0: length}))


token_by_token = Case(
    "kv_cache_decoder[static]", partial(_build, [1] * 6), tags=frozenset({"model", "state"}), smoke=False
)
prompt_then_tokens = Case(
    "kv_cache_decoder[dynamic]",
    partial(_build, [6, 1, 3, 1]),
    tags=frozenset({"model", "state", "dynamic"}),
    smoke=False,
)
