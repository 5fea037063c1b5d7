"""The inputs that a case is run on, and the state that it changes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from etsuite.cases.case import Inputs
from etsuite.evaluator.core import fresh
from etsuite.evaluator.replay import with_same_strides
from etsuite.steps.eager import call_model, split_arguments


def bind_strings(module: torch.nn.Module, samples: Sequence[Inputs]) -> list[Inputs]:
    """The runtime takes no string. Export specializes on one anyway, so bind it to the module and pass None."""
    leaves, spec = pytree.tree_flatten(samples[0])
    strings = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, str)}
    if not strings:
        return list(samples)

    def restore(_: Any, args: Inputs, kwargs: dict[str, Any]) -> tuple[Inputs, dict[str, Any]]:
        given = pytree.tree_leaves((args, kwargs))
        return split_arguments(spec.unflatten([strings.get(at, leaf) for at, leaf in enumerate(given)]))

    module.register_forward_pre_hook(restore, with_kwargs=True)
    return [pytree.tree_map_only(str, lambda _: None, sample) for sample in samples]


@contextlib.contextmanager
def restoring_buffers(module: torch.nn.Module, only: Sequence[str] | None = None) -> Iterator[list[str]]:
    """Put the module's buffers back afterwards, and list those that had changed."""
    buffers = {name: buffer for name, buffer in module.named_buffers() if only is None or name in only}
    saved = fresh(buffers)
    changed: list[str] = []
    versions = {name: buffer._version for name, buffer in buffers.items()}
    try:
        yield changed
    finally:
        for name, now in list(module.named_buffers()):
            if name in buffers and (now is not buffers[name] or now._version != versions[name]):
                changed.append(name)
                owner, _, attribute = name.rpartition(".")
                # The same tensor where it can be, since the module may hold it under another name too.
                original = buffers[name].detach() if buffers[name].requires_grad else buffers[name]
                setattr(module.get_submodule(owner), attribute, original.copy_(saved[name].detach()))


def run_eager(module: torch.nn.Module, samples: Sequence[Inputs], written: Sequence[int] = ()) -> list[list[Any]]:
    return call_model(module, map(with_same_strides, samples), written)


def run_and_find_writes(module: torch.nn.Module, samples: Sequence[Inputs]) -> tuple[list[list[Any]], tuple[int, ...]]:
    """The flat outputs of each sample, and the positions of the flat inputs that the model wrote to."""
    copies = [with_same_strides(sample) for sample in samples]
    outputs = call_model(module, copies)
    # A new copy has version 0, and each write raises it.
    leaves = (pair for sample in copies for pair in enumerate(pytree.tree_leaves(sample)))
    return outputs, tuple(sorted({at for at, leaf in leaves if getattr(leaf, "_version", 0)}))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous or channels_last. The Python runtime takes no other strides."""
    return tensor.is_contiguous() or is_channels_last(tensor)


def is_channels_last(tensor: torch.Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.dim() in formats and tensor.is_contiguous(memory_format=formats[tensor.dim()])
