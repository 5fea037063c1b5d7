"""Running a program whose delegates are Python models: in ExecuTorch's runtime, or else in eager mode."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etsuite.steps.bridge import NoBridge, load_bridge
from etsuite.steps.running import Calls, run_graph, run_pte


@dataclass(frozen=True)
class Delegate:
    """What the runtime gives a backend when it loads one delegate."""

    processed_bytes: bytes
    compile_specs: Mapping[str, bytes]
    named_data: Callable[[str], bytes]  # only while the delegate loads. It raises KeyError for an absent name


# It takes the delegate's inputs, followed by a blank tensor for each output. It returns the outputs.
Execute = Callable[[list[Any]], Sequence[Any]]
Load = Callable[[Delegate], Execute]


def run_pte_with_model(
    backend_id: str, load: Load, pte: bytes, samples: Iterable[Sequence[Any]], workdir: Path, calls: Calls
) -> list[list[Any]]:
    """Run the .pte in ExecuTorch's runtime, where `load` makes each delegate of that backend."""
    with registered(backend_id).serving(load):
        return run_pte(pte, samples, workdir, calls)


def run_graph_with_model(load: Load, program: Any, samples: Iterable[Sequence[Any]]) -> list[list[Any]]:
    """Evaluate the lowered graph in eager mode, where `load` makes each delegate."""
    import torch

    @functools.cache
    def loaded(module: Any) -> Execute:
        store = module.named_data_store_output
        named = {key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()} if store else {}
        return load(Delegate(bytes(module.processed_bytes), compile_specs_of(module), named.__getitem__))

    def blank(like: Any) -> Any:
        shape = [size if isinstance(size, int) else size.node.hint for size in like.shape]
        return torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype)

    def call_delegate(module: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        nodes = module.original_module.graph.output_node().args[0]
        return loaded(module)([*inputs, *(blank(node.meta["val"]) for node in nodes)])

    return run_graph(program, samples, call_delegate)


def compile_specs_of(module: Any) -> dict[str, bytes]:
    """Return the compile specs of a lowered delegate, by their keys."""
    return {spec.key: bytes(spec.value) for spec in module.compile_specs}


def in_memory_order(tensor: Any) -> Any:
    """Return the tensor with its dimensions as they lie in memory: channels_last becomes NHWC."""
    return tensor.permute(tensor.dim_order()).contiguous()


def tensor_from_bytes(data: bytes, dtype: Any, shape: Sequence[int], dim_order: Sequence[int]) -> Any:
    """Return the tensor that lies in memory as these bytes."""
    import torch

    order = list(dim_order)
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])


class _CompileSpec(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char_p), ("value", ctypes.c_void_p), ("size", ctypes.c_size_t))


class _Argument(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("kind", ctypes.c_char_p),
        ("number", ctypes.c_double),
        ("integer", ctypes.c_int64),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("sizes", ctypes.POINTER(ctypes.c_int32)),
        ("dim_order", ctypes.POINTER(ctypes.c_uint8)),
        ("data", ctypes.c_void_p),
    )


class PythonBackend:
    """A backend that is registered with the runtime. It stays registered for the life of the process."""

    def __init__(self, backend_id: str) -> None:
        from executorch.runtime import Runtime

        registry = Runtime.get().backend_registry
        if backend_id in registry.registered_backend_names:
            raise NoBridge(f"the runtime has a {backend_id} of its own. To fix: use a build without it")
        self._library = load_bridge()
        self._library.bridge_resize.restype = self._library.bridge_read.restype = ctypes.c_bool
        self._load: Load | None = None
        self._loaded: list[Execute] = []
        self._error: BaseException | None = None
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        load_type = ctypes.CFUNCTYPE(pointer, pointer, size, ctypes.POINTER(_CompileSpec), size, pointer)
        execute_type = ctypes.CFUNCTYPE(ctypes.c_bool, pointer, ctypes.POINTER(_Argument), size)
        self._callbacks = load_type(self._catching(self._on_load)), execute_type(self._catching(self._on_execute))
        self._library.bridge_register(backend_id.encode(), *self._callbacks)
        if backend_id not in registry.registered_backend_names:
            raise NoBridge(f"the runtime did not accept {backend_id}. To fix: install ExecuTorch's wheel")

    @contextlib.contextmanager
    def serving(self, load: Load) -> Iterator[None]:
        """Let `load` make the delegates. An exception of the model takes the place of the runtime's error number."""
        self._load, self._error = load, None
        try:
            yield
        except RuntimeError:
            if self._error is None:
                raise
        finally:
            self._load, self._loaded = None, []
        if self._error is not None:
            raise self._error

    def _catching(self, callback: Callable[..., int]) -> Callable[..., int]:
        """An exception cannot pass through the runtime, so the callback keeps it and reports a failure."""

        def catch(*arguments: Any) -> int:
            try:
                return callback(*arguments)
            except BaseException as error:
                self._error = error
                return 0

        return catch

    def _on_load(self, data: int, size: int, specs: Any, count: int, data_map: int) -> int:
        if self._load is None:
            return 0
        options = {spec.key.decode(): ctypes.string_at(spec.value, spec.size) for spec in specs[:count]}
        named_data = functools.partial(self._named_data, data_map)
        self._loaded.append(self._load(Delegate(ctypes.string_at(data, size), options, named_data)))
        return len(self._loaded)  # the handle, which must not be 0

    def _named_data(self, data_map: int, key: str) -> bytes:
        found: list[bytes] = []
        take_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
        take = take_type(lambda data, size: found.append(ctypes.string_at(data, size)))
        if not self._library.bridge_read(ctypes.c_void_p(data_map), key.encode(), take):
            raise KeyError(key)
        return found[0]

    def _on_execute(self, handle: int, given: Any, count: int) -> int:
        arguments = given[:count]
        values = [_read_argument(argument) for argument in arguments]
        outputs = list(self._loaded[handle - 1](list(values)))
        if not 0 < len(outputs) <= count:
            raise RuntimeError(f"the model returned {len(outputs)} outputs for a delegate of {count} arguments")
        for at, output in enumerate(outputs, count - len(outputs)):
            self._write_output(arguments[at], values[at], output)
        return 1

    def _write_output(self, argument: _Argument, blank: Any, output: Any) -> None:
        fits = output.dtype == blank.dtype and output.dim() == blank.dim()
        if fits and output.shape != blank.shape:
            sizes = (ctypes.c_int32 * output.dim())(*output.shape)
            fits = self._library.bridge_resize(ctypes.byref(argument), sizes, ctypes.c_size_t(output.dim()))
        if not fits:
            returned, declared = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (output, blank))
            raise RuntimeError(f"the delegate returns {returned} for an output of {declared}")
        laid_out = output.permute(argument.dim_order[: argument.rank]).contiguous()
        ctypes.memmove(argument.data, laid_out.data_ptr(), laid_out.nbytes)


@functools.cache
def registered(backend_id: str) -> PythonBackend:
    """Register a backend under this name, once. It raises `NoBridge` where that cannot be done."""
    return PythonBackend(backend_id)


def _read_argument(argument: _Argument) -> Any:
    """Return a copy of one of the runtime's values."""
    import math

    from executorch.exir.scalar_type import ScalarType
    from executorch.exir.tensor import get_scalar_type

    scalars = {b"float": argument.number, b"int": argument.integer, b"bool": bool(argument.integer), b"none": None}
    if argument.kind in scalars:
        return scalars[argument.kind]
    if argument.kind != b"tensor":
        raise TypeError("a model of a delegate can take only tensors, numbers and None")
    dtype, shape = get_scalar_type(ScalarType(argument.dtype)), argument.sizes[: argument.rank]
    size = math.prod(shape) * dtype.itemsize
    data = ctypes.string_at(argument.data, size) if size else b""
    return tensor_from_bytes(data, dtype, shape, argument.dim_order[: argument.rank])
