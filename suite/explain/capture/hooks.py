"""Puts a function around every pass and every backend's `preprocess`. Nothing takes it out again."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, pass_base
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.program import _program
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra import pass_manager
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etsuite.shortcuts import replace_everywhere

Graph = fx.GraphModule | ExportedProgram


class Hooks(Protocol):
    def around_pass(self, owner: Any, graph: Graph, run: Callable[[], Any], unchanged: Any) -> Any:
        """`owner` is the pass or the function. `unchanged` is what skips it if returned, or None if nothing does."""

    def around_preprocess(self, function: Any, program: ExportedProgram, specs: Any) -> Any: ...

    def around_partition(self, program: ExportedProgram) -> AbstractContextManager[None]: ...

    def program_seen(self, program: ExportedProgram) -> None: ...

    def edge_program_made(self, program: ExportedProgram) -> None: ...

    def program_emitted(self, manager: ExecutorchProgramManager) -> None: ...

    def node_edited(self, node: fx.Node) -> None: ...


def install(hooks: Hooks, quantized: bool) -> None:
    _for_each_class(PassBase, functools.partial(_wrap_pass, hooks))
    _for_each_class(
        pass_base.ExportedProgramPassBase,
        lambda cls: _wrap_method(hooks, cls, "__call__", lambda p: pass_base.ExportedProgramPassResult(p, False)),
    )
    _for_each_class(BackendDetails, functools.partial(_wrap_preprocess, hooks))
    _for_each_class(Partitioner, functools.partial(_wrap_partition, hooks))
    _wrap_method(hooks, MemoryPlanningPass, "run")
    _wrap_plain_functions(hooks)
    ExportedProgram.run_decompositions = _wrapped(hooks, ExportedProgram.run_decompositions)  # type: ignore[method-assign]
    for name, function in list(vars(_program).items()):
        if name.endswith("_pass") and inspect.isfunction(function):
            setattr(_program, name, _wrapped(hooks, function))
    if quantized:
        _wrap_quantizing(hooks)
    _after(EdgeProgramManager, "__init__", lambda edge, _: _each_program(edge, hooks.edge_program_made))
    _after(ExecutorchProgramManager, "__init__", lambda manager, _: hooks.program_emitted(manager))
    _after(fx.Graph, "create_node", lambda _, node: hooks.node_edited(node))
    _before(fx.Graph, "erase_node", hooks.node_edited)
    _before(_program.ExportedProgramPassManager, "__call__", hooks.program_seen)


def _for_each_class(base: type, edit: Callable[[type], None]) -> None:
    """Also the subclasses that are yet to be imported."""
    classes: list[type] = [base]
    for cls in classes:
        classes += set(cls.__subclasses__()).difference(classes)
        edit(cls)
    own = vars(base).get("__init_subclass__")

    def init_subclass(cls: type, **options: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**options)  # type: ignore[arg-type]
        edit(cls)

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]


def _wrap_pass(hooks: Hooks, cls: type) -> None:
    """Some backends run a pass by its `call`."""
    for name in ("__call__", "call"):
        _wrap_method(hooks, cls, name, lambda module: PassResult(module, False))


def _wrap_method(hooks: Hooks, cls: type, name: str, unchanged: Callable[[Any], Any] = lambda _: None) -> None:
    if not inspect.isfunction(method := vars(cls).get(name)):
        return

    @functools.wraps(method)
    def watched(self: Any, *args: Any, **options: Any) -> Any:
        run = functools.partial(method, self, *args, **options)
        graph = next((value for value in (*args, *options.values()) if isinstance(value, Graph)), None)
        return run() if graph is None else hooks.around_pass(self, graph, run, unchanged(graph))

    setattr(cls, name, watched)


def _wrapped(hooks: Hooks, function: Any, unchanged: Callable[[Any], Any] = lambda _: None) -> Any:
    @functools.wraps(function)
    def watched(*args: Any, **options: Any) -> Any:
        run = functools.partial(function, *args, **options)
        is_pass = args and isinstance(args[0], Graph)
        return hooks.around_pass(function, args[0], run, unchanged(args[0])) if is_pass else run()

    return watched


def _wrap_plain_functions(hooks: Hooks) -> None:
    """A pass manager takes any callable for a pass, and wraps it first."""
    stock = pass_manager.pass_result_wrapper

    def wrapper(function: Any) -> Any:
        if function is None or isinstance(inspect.unwrap(function), PassBase):
            return stock(function)
        return stock(_wrapped(hooks, function, lambda module: PassResult(module, False)))

    replace_everywhere(stock, wrapper)


def _wrap_quantizing(hooks: Hooks) -> None:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import Quantizer

    _for_each_class(Quantizer, lambda cls: _wrap_method(hooks, cls, "transform_for_annotation"))
    _for_each_class(Quantizer, lambda cls: _wrap_method(hooks, cls, "annotate"))
    for name, function in list(vars(quantize_pt2e).items()):
        if inspect.isfunction(function) and not name.endswith("_pt2e"):
            setattr(quantize_pt2e, name, _wrapped(hooks, function))


def _wrap_preprocess(hooks: Hooks, cls: type) -> None:
    if "preprocess" not in vars(cls) or cls is BackendDetails:
        return
    function = cls.preprocess  # type: ignore[attr-defined]

    @functools.wraps(function)
    def watched(edge_program: ExportedProgram, compile_specs: Any) -> Any:
        return hooks.around_preprocess(function, edge_program, compile_specs)

    cls.preprocess = staticmethod(watched)  # type: ignore[attr-defined]


def _wrap_partition(hooks: Hooks, cls: type) -> None:
    method = vars(cls).get("partition")
    if not inspect.isfunction(method):
        return

    @functools.wraps(method)
    def watched(self: Any, *args: Any, **options: Any) -> Any:
        with hooks.around_partition([*args, *options.values()][0]):
            return method(self, *args, **options)

    cls.partition = watched  # type: ignore[attr-defined]


def _each_program(edge: Any, function: Callable[[ExportedProgram], None]) -> None:
    for method in edge.methods:
        function(edge.exported_program(method))


def _after(cls: type, name: str, then: Callable[[Any, Any], None]) -> None:
    method = getattr(cls, name)

    @functools.wraps(method)
    def watched(self: Any, *args: Any, **options: Any) -> Any:
        then(self, result := method(self, *args, **options))
        return result

    setattr(cls, name, watched)


def _before(cls: type, name: str, first: Callable[[Any], None]) -> None:
    """`first` gets the method's first argument."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def watched(self: Any, *args: Any, **options: Any) -> Any:
        first([*args, *options.values()][0])
        return method(self, *args, **options)

    setattr(cls, name, watched)
