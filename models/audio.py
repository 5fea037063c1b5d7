"""torchaudio's speech models, with random weights and short inputs."""

from itertools import chain

import torch
from torch import nn

from etsuite.cases.case import Cases, Inputs
from etsuite.models._architecture import Architecture, Span
from etsuite.models._packages import require

_MEL_BANDS = 80


class MaskedConformer(nn.Module):
    """Takes the padding mask as an input: torchaudio sizes it from the data, which does not export."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = require("torchaudio.models").Conformer(_MEL_BANDS, 4, 128, 4, 31).conformer_layers

    def forward(self, frames: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            frames = layer(frames, padding)
        return frames


def _padded_frames(*, batch: int, frames: int) -> Inputs:
    padding = torch.arange(frames) >= frames - 3
    return torch.randn(frames, batch, _MEL_BANDS), padding.repeat(batch, 1)


def _conformer_branch_ends(model: nn.Module) -> list[nn.Module]:
    ends = ("ffn1.sequential.4", "self_attn.out_proj", "conv_module.sequential.5", "ffn2.sequential.4")
    return [layer for name, layer in model.named_modules() if name.endswith(ends)]


def _wav2letter() -> nn.Module:
    return require("torchaudio.models").Wav2Letter()


def _waveform(*, batch: int, length: int) -> Inputs:
    return (torch.randn(batch, 1, length),)


def _wavernn() -> nn.Module:
    # Lowering unrolls both GRUs over every sample, so the usual hop of 200 is out of reach.
    return require("torchaudio.models").WaveRNN(upsample_scales=[2, 2], n_classes=512, hop_length=4)


def _waveform_and_spectrogram(*, batch: int) -> Inputs:
    # The first convolution leaves two of six frames, and each is one hop of the waveform.
    return torch.randn(batch, 1, 8), torch.randn(batch, 1, 128, 6)


def _wavernn_branch_ends(model: nn.Module) -> list[nn.Module]:
    return [layer for name, layer in model.named_modules() if name.endswith("resblock_model.4")]


_ARCHITECTURES = [
    Architecture(
        "conformer",
        MaskedConformer,
        _padded_frames,
        spans={"frames": Span(32, 8)},
        axes=[{0: "frames"}, {1: "frames"}],
        damped=_conformer_branch_ends,
    ),
    Architecture("wav2letter", _wav2letter, _waveform, spans={"length": Span(2560, 320)}, axes=[{2: "length"}]),
    Architecture(
        "wavernn",
        _wavernn,
        _waveform_and_spectrogram,
        spans={"batch": Span(1)},
        axes=[{0: "batch"}, {0: "batch"}],
        damped=_wavernn_branch_ends,
    ),
]

speech_models = Cases(lambda: chain.from_iterable(_ARCHITECTURES))
