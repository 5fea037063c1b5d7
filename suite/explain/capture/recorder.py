"""Records the graph after each pass, and where an error was raised. Its worker must be thrown away afterwards."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from executorch.exir.backend.backend_details import PreprocessResult
from torch import fx
from torch.export import ExportedProgram
from torch.utils._python_dispatch import _disable_current_modes

from etsuite.explain.capture import raised
from etsuite.explain.capture.annotations import AnnotationTracer
from etsuite.explain.capture.emitted import Emitted
from etsuite.explain.capture.handlers import PassTracer, VisitorTracer, together, tracing
from etsuite.explain.capture.helpers import HelperTracer
from etsuite.explain.capture.hooks import Graph
from etsuite.explain.capture.messages import Place
from etsuite.explain.capture.methods import Methods
from etsuite.explain.capture.rules import RuleTracer
from etsuite.explain.capture.snapshot import Camera, Snapshot
from etsuite.explain.capture.source import (
    code_at,
    code_of,
    describe_node,
    file_of,
    function_of,
    is_library,
    own_methods,
    target_name,
    working_file,
)
from etsuite.pipeline.evidence import causes
from etsuite.reports.results.record import Culprit

_RECENT_PROGRAMS = 8


@dataclass(eq=False)
class Step:
    """Some code, and the graph that it left."""

    code: Culprit
    graph: Snapshot
    stage: str
    is_pass: bool = True  # False for what ran between two passes: `code` is then only the function that called them
    edits: list[tuple[str, Culprit]] = field(default_factory=list)  # each operator made or erased, and where
    handlers: dict[fx.Node, Culprit] = field(default_factory=dict)  # by the node of the graph before
    helpers: list[Culprit] = field(default_factory=list)  # the code in other files that it relied on
    rewriter: Culprit | None = None  # a helper that was handed the graph, and made the whole change


@dataclass(eq=False)
class Partition:
    """What one call of a backend's `preprocess` did."""

    preprocess: Any
    specs: Any
    steps: list[Step] = field(default_factory=list)  # the first holds the graph that it was handed
    visitors: dict[str, Culprit] = field(default_factory=dict)
    helpers: dict[str, HelperTracer] = field(default_factory=dict)  # of those, by the name of the node too
    constant_writers: dict[str, Culprit] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # of the last graph's nodes, as the visitors saw them
    processed: bytes | None = None


@dataclass(eq=False)
class State:
    """The whole program just after a step."""

    step: Step
    outer: Step  # the latest step outside the delegates
    methods: dict[str, Snapshot]  # the latest graph of each, outside the delegates
    partition: Partition | None = None  # that the step belongs to
    graphs: dict[Partition, Snapshot] = field(default_factory=dict)  # of the partitions that a backend has begun


@dataclass
class _Running:
    owner: Any
    file: str
    programs: list[ExportedProgram]
    edits: list[tuple[str, Culprit]] = field(default_factory=list)
    inner: list[tuple[Snapshot, Step]] = field(default_factory=list)  # the passes that it called, each with its input


@dataclass
class Watch:
    skip: Culprit | None = None
    outlive_backend_error: bool = False
    traces: bool = False  # note the helpers of passes, and who annotates and accepts each node
    on_place: Callable[[Place | None], None] | None = None  # hears of every pass and node, for tracing a crash
    on_step: Callable[[Partition | None, Step], None] = lambda partition, step: None
    on_edge_program: Callable[[ExportedProgram], None] = lambda program: None
    around_backend: Callable[[Partition], Any] = lambda partition: contextlib.nullcontext()

    stage: str = ""
    steps: list[Step] = field(default_factory=list)  # those outside the delegates
    partitions: list[Partition] = field(default_factory=list)
    errors: list[tuple[BaseException, Place]] = field(default_factory=list)
    backend_error: BaseException | None = None
    last_pass: Culprit | None = None  # that changed a graph
    notes: list[str] = field(default_factory=list)
    camera: Camera = field(default_factory=Camera)
    methods: Methods = field(default_factory=Methods)
    annotations: AnnotationTracer = field(default_factory=AnnotationTracer)
    rules: RuleTracer = field(default_factory=RuleTracer)
    emitted: Emitted = field(default_factory=Emitted)
    _proven: set[CodeType] = field(default_factory=set)  # all that the passes so far have run
    _programs: list[ExportedProgram] = field(default_factory=list)
    _running: list[_Running] = field(default_factory=list)
    _partition: Partition | None = None
    _calls: int = 0  # of passes
    _paused: bool = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        earlier, self._paused = self._paused, True
        try:
            with tracing(None):
                yield
        finally:
            self._paused = earlier

    def record(self, code: Culprit, graph: Graph) -> None:
        """Note the graph at the end of a stage."""
        if isinstance(graph, ExportedProgram):
            self.program_seen(graph)
        if snapshot := self._take(graph, []):
            self._add(Step(code, snapshot, self.stage, is_pass=False))

    def program_seen(self, program: ExportedProgram) -> None:
        others = [other for other in self._programs if other is not program]
        self._programs = [program, *others][:_RECENT_PROGRAMS]

    def edge_program_made(self, program: ExportedProgram) -> None:
        if not (self._paused or self._running or self._partition):
            with self.paused():
                self.on_edge_program(program)
            self.program_seen(program)

    def program_emitted(self, manager: Any) -> None:
        self.emitted.manager = manager

    def around_pass(self, owner: Any, graph: Graph, run: Callable[[], Any], unchanged: Any) -> Any:
        if self._paused or (self._running and self._running[-1].owner is owner):  # the second: super().__call__
            return run()
        with self.paused():
            code, function = code_of(owner), function_of(owner)
            if self.skip and unchanged and (code.name, code.file) == (self.skip.name, self.skip.file):
                return unchanged
            held = [value for value in getattr(owner, "__dict__", {}).values() if isinstance(value, ExportedProgram)]
            file = function.co_filename if function else file_of(type(owner))
            running = _Running(
                owner,
                file if function else working_file(type(owner)),
                [graph, *held] if isinstance(graph, ExportedProgram) else held,
            )
            before = self._take(graph, running.programs)
            if before and not self._running:
                self._add(Step(_caller(), before, self.stage, is_pass=False))
            names = [node.name for node in _module_of(graph).graph.nodes]
            # A class with no code of its own only hands nodes to functions, and one of those is what to name.
            dispatches = not function and not own_methods(type(owner))
            tracer = PassTracer(file, dispatches, lambda node: self._announce(code, node))
            helpers = HelperTracer(owner, file, self._proven, lambda graph: self._take(graph, running.programs))
        self._running.append(running)
        self._calls += 1
        self._announce(code, None)
        try:
            with tracing(self._tracer_for(owner, tracer, helpers)):
                result = run()
        except Exception as error:
            self._note_error(error, raised.in_dispatching_pass if dispatches else raised.in_pass, code)
            raise
        finally:
            self._running.pop()
            self._announce(code_of(self._running[-1].owner) if self._running else None, None)
        made = _graph_in(result, graph)
        if isinstance(made, ExportedProgram):
            self._keep_mark(graph, made)
            self.program_seen(made)
        if before and (after := self._take(made, running.programs)) and after is not before:
            named = zip(before.graph.nodes, names, strict=True)
            handlers = {node: tracer.handlers[name] for node, name in named if name in tracer.handlers}
            step = Step(code, after, self.stage, True, running.edits, handlers)
            with self.paused():
                step.helpers = [*(inner.code for _, inner in running.inner), *helpers.helpers()]
            whole = (made.code for made in helpers.rewrites if made.before is before and made.after is after)
            step.rewriter = next(whole, None)
            self._finish(before, step, running.inner)
        self._proven.update(helpers.ran)
        return result

    def _tracer_for(self, owner: Any, nodes: PassTracer, helpers: HelperTracer) -> Any:
        if not self.traces:
            return None
        if self.stage == "quantize" and hasattr(owner, "annotate"):
            self.annotations.quantizer = self.annotations.quantizer or code_of(owner)
            return together(nodes, helpers, self.annotations)
        return together(nodes, helpers)

    def _keep_mark(self, given: Graph, made: ExportedProgram) -> None:
        """Mark a method's program again, if the pass exported it anew and so gave its inputs their old names."""
        method = self.methods.of(given.graph)
        if method and not self._partition and not self.methods.of(made.graph):
            with self.paused():
                self.methods.mark({method: made})

    def _finish(self, before: Snapshot, step: Step, inner: list[tuple[Snapshot, Step]]) -> None:
        """A pass that changes nothing itself, and only calls others, gives way to those."""
        handed, left = [given for given, _ in inner], [made.graph for _, made in inner]
        steps = inner if [*handed, step.graph] == [before, *left] else [(before, step)]
        if self._running:
            self._running[-1].inner += steps
        else:
            for _, made in steps:
                self._add(made)

    @contextlib.contextmanager
    def around_partition(self, program: ExportedProgram) -> Iterator[None]:
        with self.methods.noting_taggers(program), tracing(together(self.rules) if self.traces else None):
            yield

    def around_preprocess(self, function: Any, program: ExportedProgram, specs: Any) -> Any:
        if self._paused or self._partition or self._running:
            return function(program, specs)
        partition = self._partition = Partition(function, specs)
        self.partitions.append(partition)
        outer, self._programs = self._programs, []
        self.record(code_of(function), program)
        tracer = VisitorTracer(self._announce, self._graph_handed)
        try:
            if self.backend_error is None:
                with self.around_backend(partition), tracing(tracer):
                    result = function(program, specs)
        except Exception as error:
            self._note_error(error, raised.in_backend, code_of(function))
            if not self.outlive_backend_error:
                raise
            self.backend_error = error
        finally:
            self._partition, self._programs = None, outer
        if self.backend_error is not None:
            # Lowering goes on without the backend, since a partition can only be evaluated within its program.
            result = PreprocessResult(f"partition {len(self.partitions)} failed".encode())
        partition.processed, partition.visitors = result.processed_bytes, tracer.visitors
        partition.helpers, partition.constant_writers = tracer.helpers, tracer.constant_writers
        partition.names = [node.name for node in tracer.graph.nodes] if tracer.graph else []
        return result

    def _graph_handed(self, code: Culprit, graph: Graph) -> Callable[[Any], bool]:
        steps = self._partition.steps if self._partition else self.steps
        counts, before = (len(steps), self._calls), self._take(graph, [])

        def has_changed(result: Any) -> bool:
            after = self._take(_graph_in(result, graph), []) if (len(steps), self._calls) == counts else None
            if not before or not after or after is before:
                return False
            self._add(Step(steps[0].code, before, self.stage, is_pass=False))
            self._add(Step(code, after, self.stage))
            return True

        return has_changed

    def node_edited(self, node: fx.Node) -> None:
        if self._paused or not self._running or node.op != "call_function":
            return
        running = self._running[-1]
        frame: FrameType | None = sys._getframe()
        # An interpreter that is met first is copying the graph, and the pass has no say in this node.
        while frame and not _decides(frame, running.file) and frame.f_code.co_name != "run_node":
            frame = frame.f_back
        if frame and _decides(frame, running.file):
            running.edits.append((target_name(node), code_at(frame.f_code, frame.f_lineno)))

    def place_of(self, error: BaseException) -> Place | None:
        """The innermost pass or visitor that the error, or one of its causes, came through."""
        chain = list(causes(error))
        return next((place for seen, place in self.errors if any(seen is link for link in chain)), None)

    def _note_error(self, error: BaseException, find: Callable[[BaseException, Culprit], Place], code: Culprit) -> None:
        with self.paused():
            if self.place_of(error) is None:
                self.errors.append((error, dataclasses.replace(find(error, code), refused=raised.was_refusal(error))))

    def _announce(self, code: Culprit | None, node: fx.Node | None) -> None:
        if self.on_place:
            code = code or (code_of(self._partition.preprocess) if self._partition else None)
            self.on_place(Place(code, describe_node(node) if node else None) if code else None)

    def _take(self, graph: Graph, programs: list[ExportedProgram]) -> Snapshot | None:
        module = _module_of(graph)
        programs = [graph, *programs] if isinstance(graph, ExportedProgram) else programs
        if not module.graph.find_nodes(op="output"):  # it is still being built
            return None
        enclosing = [program for running in reversed(self._running) for program in running.programs]
        # A quantizer's module holds its weights itself.
        likely = [] if self.stage == "quantize" else [*programs, *enclosing, *self._programs]
        method = None
        if not self._partition:
            method = self.methods.of(module.graph)
            likely = [program for program in likely if self.methods.of(program.graph) == method]
        try:
            with self.paused(), _disable_current_modes():  # a helper may be called in the midst of tracing
                return self.camera.take(module, likely, self._partition or method)
        except Exception as error:  # a pass may leave anything, and the run must go on as it would unwatched
            self.notes.append(f"A graph of the {self.stage} stage could not be copied: {error!r}.")
            return None

    def steps_of(self, method: str | None) -> list[Step]:
        """Return the steps outside the delegates that left a graph of this method."""
        return [step for step in self.steps if self.methods.of(step.graph.graph) == method]

    def _add(self, step: Step) -> None:
        if self._partition:
            steps = earlier = self._partition.steps
        elif method := self.methods.of(step.graph.graph):
            steps, earlier = self.steps, self.steps_of(method)
        else:
            return
        if not earlier or earlier[-1].graph is not step.graph:
            steps.append(step)
            self.last_pass = step.code if step.is_pass and not self.errors else self.last_pass
            with self.paused():
                self.on_step(self._partition, step)


def _module_of(graph: Graph) -> fx.GraphModule:
    return graph.graph_module if isinstance(graph, ExportedProgram) else graph


def _graph_in(result: Any, given: Graph) -> Graph:
    """The graph that goes on: what the pass returned, or else the one that it was given to edit."""
    if isinstance(result, Graph):
        return result
    made = getattr(result, "exported_program", None) or getattr(result, "graph_module", None)
    return made if isinstance(made, Graph) else given


def _decides(frame: FrameType, file: str) -> bool:
    """Whether this is a pass's own code, other than a helper that makes any node that it is told to."""
    return frame.f_code.co_filename == file and not re.search("create.*node", frame.f_code.co_name)


def _caller() -> Culprit:
    frame = sys._getframe()
    while frame.f_back and (is_library(frame.f_code.co_filename) or frame.f_code.co_name == "__call__"):
        frame = frame.f_back
    return code_at(frame.f_code, frame.f_lineno)
