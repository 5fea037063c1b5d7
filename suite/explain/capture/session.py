"""The worker's side of a watched run."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from etsuite.evaluator.nodes import delegates_of
from etsuite.explain.capture import annotations, cutting, hooks, leftovers, raised, serializing
from etsuite.explain.capture.answers import Answer
from etsuite.explain.capture.listing import Listing, list_graph
from etsuite.explain.capture.messages import (
    CUT_POINTS,
    EVIDENCE,
    FILE,
    PLACE,
    PROGRESS,
    Evidence,
    Place,
    Request,
    Visit,
)
from etsuite.explain.capture.methods import Methods
from etsuite.explain.capture.recorder import Partition, State, Step, Watch
from etsuite.explain.capture.snapshot import Camera
from etsuite.explain.capture.source import code_of, target_name
from etsuite.explain.capture.subject import Subject
from etsuite.explain.capture.walk import Walk
from etsuite.flow.definition import Trial
from etsuite.flow.progress import Stop
from etsuite.pipeline.calls import FORWARD
from etsuite.pipeline.execute import stage_of


class Session:
    def __init__(self, request: Request, trial: Trial) -> None:
        self._request, self._trial = request, trial
        self._subject = Subject(trial, request.output)
        self._listings: dict[Partition | str | None, Listing] = {}  # the latest of each partition and method
        self._dumped = 0
        self._on_cpu: list[tuple[str, str]] = []
        self._edge_programs: dict[str, ExportedProgram] = {}
        self._place: Place | None = None
        self._error: BaseException | None = None
        self._watch = Watch(request.skip, request.failing_stage == "lower", on_edge_program=self._on_edge_program)
        self._watch.camera = Camera(self._subject.dialect.ignored_metadata)
        self._watch.methods = Methods(trial.traits.called, trial.mutated_buffers)
        self._watch.traces = request.walk
        if request.walk:
            self._watch.emitted.note_makers()
        if request.follow:
            self._watch.on_place = self._send_place
        if request.dump:
            self._watch.on_step, self._watch.around_backend = self._dump_graph, self._dumping_output
        hooks.install(self._watch, trial.flow.quantize)

    def between(self, done: str, coming: str) -> None:
        trial, watch = self._trial, self._watch
        watch.stage = done
        if done == "export":
            watch.methods.mark(trial.require_export().methods)
            if self._request.cut:
                cutting.keep_only(trial, self._request.cut.method)
        if done in ("reference", "export"):
            for program in (trial.exported or trial.float_export).methods.values():
                watch.record(code_of(torch.export.export), program)
        elif done == "quantize":
            for module in trial.quantized_methods.values():
                if isinstance(module, torch.fx.GraphModule):
                    watch.record(code_of(stage_of(trial, done)), module)
        elif done == "lower":
            self._after_lowering()
        watch.stage = coming

    def _after_lowering(self) -> None:
        trial = self._trial
        partitioner = self._partitioner()
        for program in trial.require_lowering().methods.values():
            self._on_cpu += [(node.name, target_name(node)) for node in program.graph.nodes]
            self._watch.record(code_of(partitioner or trial.edge.to_backend), program)
            if self._request.dump:
                for delegate in delegates_of(program.graph_module):
                    self._dump_delegate(delegate)

    def _partitioner(self) -> Any:
        with self._watch.paused():
            made = self._trial.flow.partitioner() if self._trial.flow.partitioner else None
        return made[0] if isinstance(made, list | tuple) and made else made

    def attempt(self, stage: str) -> None:
        """Run the stage at which the plain run ended, and keep its error."""
        try:
            stage_of(self._trial, stage)(self._trial)
        except Stop:
            pass
        except BaseException as error:  # as the pipeline does: sys.exit() raises no Exception
            self._error = error
        self._error = self._watch.backend_error or self._error
        if self._error and raised.came_from_watching(self._error):
            raise self._error
        if stage == "lower" and self._trial.lowering:
            self._after_lowering()

    def report(self) -> None:
        with self._watch.paused():
            self._trial.attach(EVIDENCE, self._gather(self.walk()))

    def walk(self) -> Walk:
        return Walk(self._subject, self._watch, self._progress)

    def _gather(self, walk: Walk) -> Evidence:
        watch, trial = self._watch, self._trial
        visits = {node: visit for part in watch.partitions for node, visit in serializing.visits_of(part).items()}
        evidence = Evidence(visits=list(visits.values()), notes=list(dict.fromkeys(watch.notes)), on_cpu=self._on_cpu)
        lowered = [state for state in walk.states if state.outer.stage == "lower"]
        evidence.own_passes = [step.code for step in watch.steps[::-1] if _is_added_by_flow(step)]
        evidence.has_dialect = trial.flow.dialect is not None
        if self._error is not None:
            place = watch.place_of(self._error)
            evidence.error, evidence.error_in_pass = place or raised.elsewhere(self._error), place is not None
            evidence.last_pass = watch.last_pass
        if self._request.look_inside and lowered:
            self._progress("looking inside the delegates")
            as_handed = next(state for state in lowered if any(state.outer.graph.delegates()))
            evidence.found = serializing.look_inside(walk, as_handed)
        if not self._request.walk or not walk.states:
            return evidence
        partitioner = self._partitioner()
        evidence.partitioner, evidence.rules = partitioner and code_of(partitioner), watch.rules.rules
        self._check_quantizer(evidence)
        trial.attach(EVIDENCE, evidence)  # evaluating a broken graph may crash
        # A wrong rewrite by the quantizer ends the case before any backend has answered.
        by_quantizer = self._request.failing_stage == "quantize" and self._error is None
        wrong = walk.outcome(walk.states[-1]).answer if by_quantizer else self._subject.backend_answer()
        if wrong and not self._subject.problem_with(wrong, walk.states[-1].outer):
            evidence.notes.append("The watched run gave the right answer, so the failure does not always happen.")
            return evidence
        is_lowered_right = bool(lowered) and self._error is None and walk.outcome(lowered[-1]).status == "right"
        if is_lowered_right and (found := leftovers.unread_metadata(walk, lowered[-1])):
            evidence.found = found  # the graphs after it go wrong wherever the notes happen to be dropped
            return evidence
        walk.add_changes(evidence, wrong)
        trial.attach(EVIDENCE, evidence)
        evidence.found = watch.emitted.first_difference()
        evidence.program_is_faithful = watch.emitted.is_faithful
        if visits and is_lowered_right and not evidence.found:
            trial.attach(EVIDENCE, evidence)
            self._progress("looking for the node that the backend gets wrong")
            self._search_delegates(evidence, walk, lowered[-1], wrong, visits)
        return evidence

    def _search_delegates(
        self, evidence: Evidence, walk: Walk, state: State, wrong: Answer | None, visits: dict[fx.Node, Visit]
    ) -> None:
        """Look for the fault in what the backend made of its last graphs. `wrong` is None if nothing ran."""
        if wrong:
            evidence.ignored = serializing.ignored_arguments(walk, state, wrong, visits)
        evidence.found = serializing.lost_value(self._watch.partitions, visits, evidence.ignored)
        evidence.found = evidence.found or serializing.look_inside(walk, state)
        if wrong and not evidence.found and not evidence.ignored:
            evidence.found = serializing.wrong_constant(walk, state)
            if not evidence.found and (node := serializing.first_wrong_node(walk, state)):
                evidence.first_wrong = visits[node]

    def _check_quantizer(self, evidence: Evidence) -> None:
        trial, tracer = self._trial, self._watch.annotations
        for module in trial.quantized_methods.values():
            if not isinstance(module, fx.GraphModule):
                continue
            evidence.oddities += annotations.oddities(module, tracer)
            if len(trial.traits.calls) == 1:
                evidence.misfits += annotations.misfits(module, tracer, trial.reference.samples[0])

    def _on_edge_program(self, program: ExportedProgram) -> None:
        trial = self._trial
        method = self._watch.methods.of(program.graph)
        exported = trial.exported.methods if trial.exported else {}
        if method is None or method not in exported or method in self._edge_programs:
            return
        if program.graph_signature.user_inputs != exported[method].graph_signature.user_inputs:
            return  # partitioners make edge programs of their own, as patterns
        self._edge_programs[method] = program
        if self._request.cut:
            cutting.cut(program, self._request.cut.name)
            cutting.expect_from(trial, method, program)
        elif self._request.walk and len(self._edge_programs) == len(exported):
            trial.attach(CUT_POINTS, cutting.cut_points(self._edge_programs, trial.traits, self._subject.dialect))

    def _progress(self, text: str) -> None:
        self._trial.attach(PROGRESS, text)

    def _send_place(self, place: Place | None) -> None:
        if place != self._place:
            self._place = place
            self._trial.attach(PLACE, place)

    def _name_of(self, partition: Partition) -> str:
        return f"delegate{self._watch.partitions.index(partition)}"

    def _dump_graph(self, partition: Partition | None, step: Step) -> None:
        method = self._watch.methods.of(step.graph.graph)
        listing = list_graph(step.graph, self._listings.get(partition or method))
        self._listings[partition or method] = listing
        part = step.stage
        if partition:
            part = self._name_of(partition)
        elif method != FORWARD:
            part += f"-{method}"
        name = f"{self._dumped:03}-{part}-{step.code.name}.txt"
        self._dumped += 1
        self._trial.attach(FILE, (name, listing.text().encode(errors="replace")))

    def _dump_delegate(self, delegate: Any) -> None:
        partition = next((p for p in self._watch.partitions if p.processed is delegate.processed_bytes), None)
        if partition is None or self._watch.backend_error:
            return
        own = self._subject.dialect.files
        for ending, data in {".bin": delegate.processed_bytes, **(own(self._trial, delegate) if own else {})}.items():
            self._trial.attach(FILE, (self._name_of(partition) + ending, bytes(data)))

    @contextlib.contextmanager
    def _dumping_output(self, partition: Partition) -> Iterator[None]:
        """What a backend and its compiler print. Native code and child processes write to the descriptors."""
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        with tempfile.TemporaryFile() as file:
            try:
                for descriptor in saved:
                    os.dup2(file.fileno(), descriptor)
                yield
            finally:
                sys.stdout.flush()
                for descriptor, original in saved.items():
                    os.dup2(original, descriptor)
                    os.close(original)
                file.seek(0)
                if output := file.read():
                    self._trial.attach(FILE, (f"{self._name_of(partition)}.log", output))


def _is_added_by_flow(step: Step) -> bool:
    return step.is_pass and not step.code.file.startswith(("torch/", "torchao/", "executorch/exir/"))
