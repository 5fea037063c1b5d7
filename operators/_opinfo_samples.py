"""Picks the samples of an OpInfo that make good cases."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from etsuite.cases.case import Subject, Unavailable
from etsuite.pipeline.samples import is_channels_last

_UNINITIALISED = re.compile(r"empty|resize")
_LOOKED_AT = 60  # samples of one operator; some have thousands
_EXPORTS_TRIED = 6
_MAX_ELEMENTS = 20_000


@functools.cache
def database() -> dict[str, Any]:
    """Every OpInfo that takes float32 on the CPU, by name and variant."""
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        raise Unavailable(f"torch's OpInfo samples need {error.name}: pip install 'etsuite[opinfo]'") from error
    usable = [info for info in op_db if torch.float32 in info.supported_dtypes("cpu")]
    return {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in usable}


def subject(name: str, rank: int) -> Subject:
    if name not in database():
        raise Unavailable(f"torch {torch.__version__} has no float32 OpInfo named {name}")
    for found in itertools.islice(subjects(name), rank, None):
        return found
    raise Unavailable(f"torch {torch.__version__} has fewer than {rank + 1} usable samples of {name}")


def subjects(name: str) -> Iterator[Subject]:
    """The usable samples, best first. Their values are torch's own, whatever the run's seed."""
    if _UNINITIALISED.search(name):
        return
    info = database()[name]
    with torch.random.fork_rng(devices=[]):
        samples = list(itertools.islice(info.sample_inputs("cpu", torch.float32), _LOOKED_AT))
    modules = sorted((_Sample(info.op, sample) for sample in samples), key=_Sample.interest, reverse=True)
    for module in itertools.islice(filter(_is_informative, modules), _EXPORTS_TRIED):
        if _exports(module):
            yield Subject(module, [_dense(module.inputs)])


class _Sample(torch.nn.Module):
    """Takes the sample's tensors, wherever they sit in its arguments, and bakes in the rest."""

    def __init__(self, function: Any, sample: Any) -> None:
        super().__init__()
        leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def run(*tensors: torch.Tensor) -> Any:
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = spec.unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        # Closures, since export would take a tensor attribute for a constant of the module.
        self._run, self._inputs = run, lambda: tuple(leaves[at] for at in places)
        self.arguments = len(sample.args) + len(sample.kwargs)

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return self._inputs()

    def interest(self) -> tuple[bool, int, int]:
        """Enough elements to show a fault, then more arguments, then a higher rank."""
        first = self.inputs[0] if self.inputs else torch.empty(0)
        return first.numel() >= 6, self.arguments, min(first.dim(), 4)

    def forward(self, *tensors: torch.Tensor) -> Any:
        result = self._run(*tensors)
        return tuple(result) if isinstance(result, tuple | list) else result


class _RandomnessWatch(TorchDispatchMode):
    """Comparing two runs would not do: OpInfo reseeds around a random operator."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_complex()


def _is_informative(module: _Sample) -> bool:
    """Real tensors in and out, nothing random or mutated, and an answer that is finite and not all zeros."""
    if not all(map(_is_plain, module.inputs)) or not 1 < sum(t.numel() for t in module.inputs) <= _MAX_ELEMENTS:
        return False
    inputs = _dense(module.inputs)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _RandomnessWatch() as watch:
            outputs = pytree.tree_leaves(module(*inputs))
    except Exception:  # some samples need a GPU, or hold only for their own strides
        return False
    if watch.drew or not all(map(_is_plain, outputs)):
        return False
    if not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(inputs, module.inputs, strict=True)):
        return False
    return all(out.isfinite().all() for out in outputs) and any(out.any() for out in outputs)


def _exports(module: _Sample) -> bool:
    with contextlib.suppress(Exception):
        torch.export.export(module, _dense(module.inputs))
        return True
    return False


def _dense(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a copy with strides that the runtime takes."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        layout = torch.preserve_format if is_channels_last(tensor) else torch.contiguous_format
        return tensor.detach().clone(memory_format=layout)

    return tuple(pytree.tree_map_only(torch.Tensor, convert, inputs))
