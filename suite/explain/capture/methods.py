"""Tells the graphs of a program's methods apart, and sees who gives their shared state to a delegate."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from etsuite.explain.capture.source import code_at
from etsuite.reports.results.record import Culprit


class Methods:
    """A pass is not told which method it works on. So the methods of a watched run get inputs with unique names."""

    def __init__(self, names: Collection[str] = ("forward",), state: Collection[str] = ()) -> None:
        self.names = list(dict.fromkeys(names))
        self.state = state  # the buffers that some method writes
        self.taggers: dict[tuple[str | None, str], Culprit] = {}  # by method and buffer: who gave it to a delegate
        self._by_input: dict[str, str] = {}

    def mark(self, programs: Mapping[str, ExportedProgram]) -> None:
        """Rename the inputs of these programs after their methods."""
        if len(self.names) == 1:
            return
        for method, program in programs.items():
            signature = program.graph_signature
            for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
                if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument):
                    name = f"{node.name}_of_{method}".lower()
                    signature.replace_all_uses(node.name, name)
                    node.name = node.target = name
                    self._by_input[name] = method
            program.graph_module.recompile()

    def of(self, graph: fx.Graph) -> str | None:
        """Return the method that this is a graph of. None stands for one that is not marked, such as a pattern."""
        if len(self.names) == 1:
            return self.names[0]
        for node in graph.find_nodes(op="placeholder"):
            if node.name in self._by_input:
                return self._by_input[node.name]
        return None

    @contextlib.contextmanager
    def noting_taggers(self, program: ExportedProgram) -> Iterator[None]:
        """While a partitioner runs, note the line that tags each buffer that only other methods write."""
        signature = program.graph_signature
        only_read = set(self.state) - set(signature.buffers_to_mutate.values())
        method = self.of(program.graph)
        watched = []
        for node in program.graph.find_nodes(op="placeholder"):
            buffer = signature.inputs_to_buffers.get(node.name)
            if buffer in only_read:
                node.meta = _Tagged(node.meta, lambda code, key=(method, buffer): self.taggers.setdefault(key, code))
                watched.append(node)
        try:
            yield
        finally:
            for node in watched:
                node.meta = dict(node.meta)


class _Tagged(dict[str, Any]):
    """A node's metadata, which reports the line that assigns the node to a delegate."""

    def __init__(self, meta: Mapping[str, Any], report: Callable[..., object]) -> None:
        super().__init__(meta)
        self._report = report

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "delegation_tag":
            caller = sys._getframe(1)
            self._report(code_at(caller.f_code, caller.f_lineno))
        super().__setitem__(key, value)
