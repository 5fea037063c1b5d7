"""Evaluates the program as each pass left it, from the last back to the last that is right."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.capture import answers, differences
from etsuite.explain.capture.answers import Answer
from etsuite.explain.capture.evaluation import Evaluation, NodeFailed, OutsideArena
from etsuite.explain.capture.handlers import tracing
from etsuite.explain.capture.helpers import is_particular
from etsuite.explain.capture.messages import Change, Evidence, Rival, Status
from etsuite.explain.capture.recorder import Partition, State, Watch
from etsuite.explain.capture.snapshot import Snapshot, extra_metadata
from etsuite.explain.capture.source import code_at, target_name
from etsuite.explain.capture.subject import Subject
from etsuite.explain.dialect import Dialect
from etsuite.operator_facts import is_quantization

_DESCRIBED = 6  # changes that get their nodes listed


@dataclass
class Outcome:
    status: Status
    problem: str = ""
    answer: Answer | None = None


class Walk:
    def __init__(self, subject: Subject, watch: Watch, progress: Callable[[str], None]) -> None:
        self.subject, self._watch, self._progress = subject, watch, progress
        self._outcomes: dict[State, Outcome] = {}
        self.states: list[State] = []
        graphs: dict[Partition, Snapshot] = {}
        methods: dict[str, Snapshot] = {}
        for outer in watch.steps:
            methods = {**methods, str(watch.methods.of(outer.graph.graph)): outer.graph}
            if not methods.keys() >= set(subject.trial.traits.called):
                continue
            self.states.append(State(outer, outer, methods, None, graphs))
            for partition in filter(None, map(self.partition_of, outer.graph.delegates())):
                if partition not in graphs:
                    graphs = {**graphs, partition: partition.steps[0].graph}
                    for step in partition.steps[1:]:
                        graphs = {**graphs, partition: step.graph}
                        self.states.append(State(step, outer, methods, partition, graphs))

    def partition_of(self, delegate: Any) -> Partition | None:
        # Two partitions may compile to equal bytes, so it has to be the very object.
        return next((p for p in self._watch.partitions if p.steps and p.processed is delegate.processed_bytes), None)

    def evaluation(self, state: State) -> Evaluation:
        def graphs_of(delegate: Any) -> tuple[Snapshot, Snapshot]:
            if partition := self.partition_of(delegate):
                return partition.steps[0].graph, state.graphs.get(partition, partition.steps[0].graph)
            program = delegate.original_module
            return (handed := self._watch.camera.take(program.graph_module, [program])), handed

        return Evaluation(self.subject.dialect, graphs_of, self._watch.methods.state)

    def outcome(self, state: State) -> Outcome:
        if state not in self._outcomes:
            self._progress(f"evaluating the graph after {state.step.code.name}")
            self._outcomes[state] = self._judge(state)
        return self._outcomes[state]

    def _judge(self, state: State) -> Outcome:
        try:
            answer = self.subject.run(self.evaluation(state), state)
            problem = self.subject.problem_with(answer, state.outer)
        except NodeFailed as failure:
            node, error = failure.node, failure.__cause__
            ordinary = op_name(node).startswith("aten.") and not isinstance(error, NotImplementedError)
            # Metadata may give an operator a meaning that eager lacks, and then its complaint shows nothing.
            status: Status = "broken" if ordinary and not extra_metadata(node) else "unknown"
            return Outcome(status, f"{target_name(node)} raises {_first_line(error)}")
        except OutsideArena as error:
            return Outcome("broken", str(error))
        except Exception as error:  # such as a graph of some pattern, which has other inputs than the program
            return Outcome("unknown", _first_line(error))
        return Outcome("wrong" if problem else "right", problem, answer)

    def _since_last_right(self) -> list[State]:
        """It starts with the last state that is right, or else with the first of all."""
        tail, at = [], len(self.states) - 1
        while at >= 0:
            tail.append(state := self.states[at])
            if self.outcome(state).status == "right":
                break
            start = max((i for i in range(at) if self.states[i].partition is not state.partition), default=at - 1)
            # A partition that leaves a wrong answer as it found it need not be gone through.
            at = start if state.partition and self._agree(self.states[start], state) else at - 1
        return tail[::-1]

    def _agree(self, first: State, second: State) -> bool:
        one, other = self.outcome(first), self.outcome(second)
        if one.status != "wrong" or one.answer is None or other.answer is None:
            return False
        return answers.same_answer(other.answer, one.answer, self.subject.right(first.outer), self.subject.output)

    def add_changes(self, evidence: Evidence, wrong: Answer | None) -> None:
        """`wrong` is the answer to explain, if the failure is one of numbers."""
        tail, output = self._since_last_right(), self.subject.output
        evidence.graphs = len(self.states)
        last_right = tail.pop(0) if tail and self.outcome(tail[0]).status == "right" else None
        right = self.subject.right(last_right.outer if last_right else None)
        if last_right and wrong and (nearest := self.outcome(last_right).answer):
            evidence.explained_by_rounding = (
                answers.distance(nearest, wrong, output) < answers.distance(right, wrong, output) / 2
            )
            right = nearest
        described = 0
        for earlier, state in zip([last_right, *tail], tail, strict=False):
            outcome, step = self.outcome(state), state.step
            same = bool(wrong and outcome.answer and answers.same_answer(outcome.answer, wrong, right, output))
            change = Change(
                step.code,
                step.code,
                step.stage,
                step.is_pass,
                outcome.status,
                outcome.problem,
                same_answer=same,
                moves_answer=earlier is None or not self._agree(earlier, state),
                misshapen=bool(outcome.answer and not answers.same_form(outcome.answer, right)),
                in_delegate=state.partition is not None,
            )
            if earlier and change.moves_answer:
                before = self._graph_before(state)
                had, has = (differences.unexplained(graph, self.subject.dialect) for graph in (before, step.graph))
                change.unexplained = sorted({what for what, _ in has})
                change.brought_in = sorted({what for what, _ in has - had})
                described += 1
                if not self._note_frozen_buffer(change, before, step.graph) and described <= _DESCRIBED:
                    old, new = self._keeping(earlier, before), self._keeping(state, step.graph)
                    if new.overwrite:
                        differences.describe_overwrite(change, step.graph, new.overwrite)
                    else:
                        differences.describe(change, step, before, old.values, new.values)
                if change.brought_in and described == 1 and outcome.answer is not None:
                    change.rivals = self._eager_kernels(state, change.brought_in)
            if step.is_pass:
                differences.add_helpers(change, step)
            evidence.changes.append(change)

    def _eager_kernels(self, state: State, unexplained: list[str]) -> list[Rival]:
        """Find the backend's own functions that eager mode has run for these operators."""
        found: dict[str, Rival] = {}

        def evaluate(node: fx.Node, args: Any, kwargs: Any) -> Any:
            name = target_name(node)

            def note(frame: FrameType, *_: Any) -> None:
                if name not in found and is_particular(frame.f_code.co_filename):
                    found[name] = Rival(code_at(frame.f_code), f"It computes {name} in eager mode.")

            with tracing(note if differences.operator_label(node) in unexplained else None):
                return self.subject.dialect.evaluate(node, args, kwargs)

        graphs_of = self.evaluation(state).graphs_of
        self.subject.run(Evaluation(Dialect(evaluate=evaluate), graphs_of, self._watch.methods.state), state, samples=1)
        return [found[name] for name in sorted(found, key=is_quantization)]

    def _note_frozen_buffer(self, change: Change, before: Snapshot, after: Snapshot) -> bool:
        """Name the line that tagged a shared buffer, if this step moved one into a delegate. Return whether it did."""
        methods = self._watch.methods
        had = {constant.name for constant in before.constants.values()}
        has = {constant.name for constant in after.constants.values()}
        for buffer in sorted(had - has):
            tagger = methods.taggers.get((methods.of(after.graph), buffer))
            if tagger:
                change.code = tagger
                change.frozen_buffer = buffer.removeprefix("model.")
                return True
        return False

    def _graph_before(self, state: State) -> Snapshot:
        if state.partition:
            steps = state.partition.steps
        else:
            steps = self._watch.steps_of(self._watch.methods.of(state.step.graph.graph))
        return steps[steps.index(state.step) - 1].graph

    def _keeping(self, state: State, graph: Snapshot) -> Evaluation:
        """An evaluation that has the values of the nodes of `graph` on the first sample, if those can be had."""
        evaluation = self.evaluation(state)
        evaluation.kept = graph
        if self.outcome(state).answer is not None:
            self.subject.run(evaluation, state, samples=1)
        return evaluation


def _first_line(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
