"""Subjects made of a user's own module and inputs."""

import inspect
import random
from collections.abc import Mapping
from typing import Any

from etsuite.cases.case import Subject


def seed_everything(seed: int) -> None:
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def given_subject(
    module: Any, inputs: Any, dynamic_shapes: Any = None, draws: int = 0, kwargs: Mapping[str, Any] | None = None
) -> Subject:
    """It is calibrated and tested on the inputs given, and on further draws only if asked."""
    from torch.utils import _pytree as pytree

    from etsuite.cases.keywords import Keywords

    if kwargs is None and _names_arguments(module, inputs):
        inputs, kwargs = (), inputs
    sample = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    sample += (Keywords(kwargs),) if kwargs else ()
    others = [pytree.tree_map(_redraw, sample) for _ in range(draws)]
    return Subject(module, [sample, *others], dynamic_shapes=dynamic_shapes)


def _names_arguments(module: Any, inputs: Any) -> bool:
    """Whether a mapping holds keyword arguments, as a tokenizer's output does, and is not itself the one argument."""
    if not isinstance(inputs, Mapping) or not hasattr(module, "forward"):
        return False
    names = inspect.signature(module.forward).parameters
    return len(names) > 1 and all(key in names for key in inputs)


def _redraw(value: Any) -> Any:
    """Another draw that stays in the unknown domain of the given one: its values, shuffled and shrunk a little."""
    import torch

    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    shuffled = value.detach().reshape(-1)[torch.randperm(value.numel())].reshape(value.shape)
    return torch.empty_like(value).copy_(shuffled * torch.empty(value.shape).uniform_(0.75, 1.0))
