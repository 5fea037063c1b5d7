"""Every edit of an FX graph regenerates its Python source, which is almost never run."""

import functools
from typing import Any

from torch.fx import GraphModule
from torch.fx.graph import _PyTreeCodeGen

from . import Shortcut

_GENERATED = ("forward", "_code", "_lineno_map", "_prologue_start")
_recompile = GraphModule.recompile


class _Pending:
    """Stands for one generated attribute, on the class that every GraphModule has to itself, until it is read."""

    def __init__(self, module: GraphModule, name: str) -> None:
        self.module, self.name = module, name

    def __get__(self, instance: Any, owner: type) -> Any:
        _generate(self.module)
        return getattr(owner if instance is None and self.name == "forward" else self.module, self.name)


class _PendingCode:
    """What `recompile` returns, for the few callers that look at it."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(_generate(self._module), name)


def _generate(module: GraphModule) -> Any:
    code = _recompile(module)
    for name in _GENERATED[1:]:
        if name in vars(type(module)):
            delattr(type(module), name)
    return code


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    _generate(self)  # which also puts torch's own __call__ back
    return self(*args, **kwargs)


def _defer_codegen() -> None:
    from torch.fx.graph_module import _WrappedCall

    @functools.wraps(_recompile)
    def recompile(self: Any) -> Any:
        cls = type(self)
        if isinstance(codegen := self._graph._codegen, _PyTreeCodeGen):
            self._in_spec, self._out_spec = codegen.pytree_info.in_spec, codegen.pytree_info.out_spec
        if "_wrapped_call" not in vars(cls):
            cls._wrapped_call = _WrappedCall(cls, vars(cls).get("__call__"))
        for name in _GENERATED:
            setattr(cls, name, _Pending(self, name))
        for name in _GENERATED[1:]:
            vars(self).pop(name, None)
        cls.__call__ = _call
        self._recompile_submodules()
        return _PendingCode(self)

    GraphModule.recompile = recompile  # type: ignore[method-assign]


SHORTCUTS = (
    Shortcut("lazy_codegen", _defer_codegen, ("torch.fx:GraphModule.recompile", "torch.fx:GraphModule.__new__")),
)
