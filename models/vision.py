"""torchvision's classifiers, at full depth and width, with random weights and small images.

An image is as small as the model allows. Most end in a feature map of 2x2, so that pooling has work to do. AlexNet and
VGG take 224 for the map that their classifier wants, and MaxViT for its 7x7 partitions.
"""

from functools import partial
from itertools import chain

import torch
from torch import nn

from etsuite.cases.case import Cases, Inputs
from etsuite.models._architecture import Architecture, Span
from etsuite.models._packages import require

# By class of block: the parts that end in a residual branch's last layer, or in a gate's.
_DAMPED_PARTS = {
    "Bottleneck": ["bn3"],
    "EncoderBlock": ["self_attention", "mlp"],
    "FusedMBConv": ["block"],
    "InvertedResidual": ["block", "conv"],
    "MBConv": ["block", "layers"],
    "PartitionAttentionLayer": ["attn_layer", "mlp_layer"],
    "ResBottleneckBlock": ["f"],
    "SqueezeExcitation": ["fc2"],
    "SwinTransformerBlockV2": ["norm1", "norm2"],
    "_InvertedResidual": ["layers"],
}


def _damped(model: nn.Module) -> list[nn.Module]:
    layers = []
    for block in model.modules():
        # A mobile block that changes shape has no shortcut, so its branch is the whole signal.
        if getattr(block, "use_res_connect", True) and getattr(block, "apply_residual", True):
            for name, part in block.named_children():
                if name in _DAMPED_PARTS.get(type(block).__name__, ()):
                    layers.append([layer for layer in part.modules() if hasattr(layer, "weight")][-1])
    return layers


def _images(*, batch: int, height: int, width: int) -> Inputs:
    """Noise at several scales, as in a photograph: pooling would average white noise away."""
    layers = [torch.randn(batch, 3, cells, cells) for cells in (1, 2, 4, 16)]
    images = torch.randn(batch, 3, height, width) / 2
    for layer in layers:
        images += nn.functional.interpolate(layer, (height, width), mode="bilinear")
    return (images / images.square().mean(dim=(1, 2, 3), keepdim=True).sqrt(),)


def _model(name: str, **options: object) -> nn.Module:
    return require("torchvision.models").get_model(name, **options)


def _any_size(name: str, low: int = 64, step: int = 32, **options: object) -> Architecture:
    return Architecture(
        name,
        partial(_model, name, **options),
        _images,
        spans={"height": Span(low, step), "width": Span(low, step)},
        axes=[{2: "height", 3: "width"}],
        damped=_damped,
    )


def _one_size(name: str, size: int, **options: object) -> Architecture:
    """For a model whose windows or position tables fix the image size: the batch is what varies."""
    return Architecture(
        name,
        partial(_model, name, **options),
        partial(_images, height=size, width=size),
        spans={"batch": Span(1)},
        axes=[{0: "batch"}],
        damped=_damped,
    )


_ARCHITECTURES = [
    _any_size("alexnet", 224, step=8),
    _any_size("convnext_small"),
    _any_size("densenet161"),
    _any_size("efficientnet_b4"),
    _any_size("efficientnet_v2_s"),
    _any_size("googlenet", aux_logits=False, init_weights=False),
    _any_size("inception_v3", 107, aux_logits=False, init_weights=False),
    _one_size("maxvit_t", 224),
    _any_size("mnasnet1_0"),
    _any_size("mobilenet_v2"),
    _any_size("mobilenet_v3_small"),
    _any_size("regnet_y_1_6gf"),
    _any_size("resnet50"),
    _any_size("resnext50_32x4d"),
    _any_size("shufflenet_v2_x1_0"),
    _any_size("squeezenet1_1"),
    _one_size("swin_v2_t", 64),
    _any_size("vgg11", 224, step=8, init_weights=False),
    _one_size("vit_b_16", 64, image_size=64),
    _any_size("wide_resnet50_2"),
]

classifiers = Cases(lambda: chain.from_iterable(_ARCHITECTURES))
