"""torch's own transformer encoder."""

import torch
from torch import nn

from etsuite.cases.case import Cases, Inputs
from etsuite.models._architecture import Architecture, Span

_WIDTH = 128


def _encoder() -> nn.Module:
    # Sequence first: with the batch first, eager takes a fused path that no backend sees.
    layer = nn.TransformerEncoderLayer(_WIDTH, nhead=4, dim_feedforward=4 * _WIDTH, activation="gelu")
    return nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)


def _embeddings(*, batch: int, tokens: int) -> Inputs:
    return (torch.randn(tokens, batch, _WIDTH),)


encoder = Cases(
    lambda: Architecture(
        "transformer_encoder", _encoder, _embeddings, spans={"tokens": Span(8, 4)}, axes=[{0: "tokens"}]
    )
)
