"""The inputs that a case is run on, and the state that it changes."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.cases.case import Inputs
from etsuite.oracle.replay import fresh

_MAX_GROWTH = 64  # an upper bound further than this many times the example's size is not tried


def dense(sample: Inputs) -> Inputs:
    """The runtime takes contiguous and channels_last tensors, and no other strides."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        keep = tensor.dim() in formats and tensor.is_contiguous(memory_format=formats[tensor.dim()])
        return tensor.detach().clone(memory_format=torch.preserve_format if keep else torch.contiguous_format)

    return tuple(pytree.tree_map_only(torch.Tensor, convert, sample))


def bind_strings(module: torch.nn.Module, samples: Sequence[Inputs]) -> list[Inputs]:
    """The runtime takes no string. Export specializes on one anyway, so bind it to the module and pass None."""
    leaves, spec = pytree.tree_flatten(samples[0])
    strings = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, str)}
    if not strings:
        return list(samples)

    def restore(_: Any, args: Inputs) -> Inputs:
        return spec.unflatten([strings.get(at, leaf) for at, leaf in enumerate(pytree.tree_leaves(args))])

    module.register_forward_pre_hook(restore)
    return [pytree.tree_map_only(str, lambda _: None, sample) for sample in samples]


def other_sizes(program: ExportedProgram, sample: Inputs) -> list[Inputs]:
    """The sample cut or tiled to the low end, the high end and the middle of its dynamic dimensions."""
    leaves, spec = pytree.tree_flatten(sample)
    user = [spec.kind.name == "USER_INPUT" for spec in program.graph_signature.input_specs]
    values = [
        node.meta.get("val")
        for node, keep in zip(program.graph.find_nodes(op="placeholder"), user, strict=True)
        if keep
    ]
    shapes: list[Any] = [value.shape if isinstance(value, torch.Tensor) else () for value in values]
    sizes: list[Any] = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    ranges = {}
    for size in sizes:
        for symbol in size.expr.free_symbols:
            bounds = program.range_constraints.get(symbol) or size.shape_env.var_to_range[symbol]
            example = int(size.hint if size.expr == symbol else size.shape_env.backed_var_to_val[symbol])
            # Memory is planned for the example where there is no upper bound.
            upper = int(bounds.upper) if bounds.upper <= _MAX_GROWTH * example else example
            ranges[symbol] = (max(int(bounds.lower), 1), upper)
    resized: list[Any] = []
    for share in (0.0, 1.0, 0.5) if ranges else ():
        chosen = {symbol: round(low + share * (high - low)) for symbol, (low, high) in ranges.items()}
        tensors = [_resize(leaf, shape, chosen) for leaf, shape in zip(leaves, shapes, strict=True)]
        if all(_shapes(tensors) != _shapes(other) for other in (leaves, *resized)):
            resized.append(tensors)
    return [spec.unflatten(tensors) for tensors in resized]


def _shapes(tree: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(tree)]


def one_size(samples: Sequence[Inputs]) -> bool:
    return all(_shapes(sample) == _shapes(samples[0]) for sample in samples)


def _resize(tensor: Any, shape: Sequence[Any], chosen: dict[Any, int]) -> Any:
    resized = tensor
    for dim, size in enumerate(shape):
        if isinstance(size, torch.SymInt):
            resized = resized.index_select(dim, torch.arange(int(size.node.expr.subs(chosen))) % tensor.shape[dim])
    if resized is not tensor and tensor.dim() == 4 and not tensor.is_contiguous():
        resized = resized.contiguous(memory_format=torch.channels_last)
    return resized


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
                setattr(module.get_submodule(owner), attribute, buffers[name].detach().copy_(saved[name]))


def run_eager(module: torch.nn.Module, samples: Sequence[Inputs]) -> list[list[Any]]:
    with torch.no_grad():
        return [fresh(pytree.tree_leaves(module(*copy.deepcopy(sample)))) for sample in samples]
