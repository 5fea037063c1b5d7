"""One reduction, from the failing case to the files on disk."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etsuite.cases.case import CAME_QUANTIZED, Case, Inputs
from etsuite.explain.culprit.find import find_culprit
from etsuite.explain.explanation import Explanation
from etsuite.flow.definition import TestFlow
from etsuite.pipeline.job import DEFAULT_STAGES, REWRITTEN_OUTPUTS, Job, Listener, StageList
from etsuite.reduce.capture import CHECKS_IR, SAMPLES, SKETCH, send_samples, send_sketch
from etsuite.reduce.check import OUTPUTS, check_source, send_outputs
from etsuite.reduce.script import Script, ScriptWriter
from etsuite.reduce.search import NotFaithful, Search
from etsuite.reports.results.record import FAILING, STAGES, Result
from etsuite.reports.results.text import count, first_line, verdict_at
from etsuite.reports.store.files import writing
from etsuite.sketch.graph import GETITEM, Ref, Sketch, Step, Values
from etsuite.sketch.render import build_subject
from etsuite.workers.pool import Pool, Settings

_CAPTURE = "capture"


class NotReduced(Exception):
    """There is no failure that a script could show. The message says why."""


class _OutOfTime(Exception):
    pass


@dataclass
class Reduction:
    case: Case
    flow: TestFlow
    seed: int
    original: Result
    operators_before: int
    sketch: Sketch
    result: Result  # of the reduced model
    graph_is_minimal: bool
    finished: bool
    attempts: int
    check: str
    timeout: float
    explanation: Explanation | None = None  # of the reduced model

    @property
    def culprit(self) -> Step | None:
        """No operator of a minimal graph can go, so the failure first shows at the last, or at the wrong output."""
        # A memory plan that is wrong is no operator's fault.
        if not self.graph_is_minimal or not self.sketch.operators or self.result.at_fault == "export":
            return None
        steps = {step.name: step for step in self.sketch.steps}
        output = dict(enumerate(self.sketch.outputs)).get(-1 if self.result.output is None else self.result.output)
        step = steps.get(output.name) if isinstance(output, Ref) else None
        while step and step.target == GETITEM:
            step = steps.get(step.reads[0])
        return step or self.sketch.operators[-1]

    @property
    def headline(self) -> str:
        what = f"{self.culprit.target}: " if self.culprit else ""
        return f"{what}{verdict_at(self.result.verdict, self.result.stage)} on {self.flow.name}"

    def write_script(self, path: Path) -> Script:
        writer = ScriptWriter(self.sketch, self.flow, self.result, self.check, self.timeout)
        script = writer.write(f"{self.headline}: {first_line(self.result.message)}")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(script.text, encoding="utf-8")
            if script.stored:
                torch.save(script.stored, path.with_suffix(".pt"))
        return script

    def compiler_folder(self, script: Path) -> Path | None:
        """Return where the report for a compiler's maintainers goes, if a compiler is the culprit."""
        if not self.explanation or not self.explanation.files or not self.explanation.culprit:
            return None
        return script.with_name(f"{script.stem}-{self.explanation.culprit.name.lower()}")

    def write_compiler_report(self, script: Path) -> list[Path]:
        """Write that report beside the script, if there is one. Return its folder."""
        folder = self.compiler_folder(script)
        if not folder or not self.explanation:
            return []
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name, data in self.explanation.files.items():
                (folder / name).write_bytes(data)
        return [folder]


class Reducer:
    """Keeps its workers between reductions, until it is closed."""

    def __init__(
        self,
        flow: TestFlow,
        *,
        timeout: float | None = None,
        say: Callable[[str], None] = print,
        tick: Callable[[], None] = lambda: None,
        traced: Mapping[str, Mapping[Path, str]] | None = None,
    ) -> None:
        """`tick` and `traced` are for its pool, which the caller may use for jobs of its own."""
        self._given_flow, self._timeout, self._say, self._callers_tick = flow, timeout, say, tick
        self._flow = flow  # as it lowers the case that was last captured
        self.pool = Pool([flow], Settings(rerun=False, timeout=timeout, traced=traced), self._tick)
        self._deadline: float | None = None
        self._attempts = 0

    def close(self) -> None:
        self.pool.close()

    def reduce(self, case: Case, seed: int = 0, budget: float = 150.0, *, explain: bool = True) -> Reduction:
        """After `budget` seconds of searching, or on Ctrl-C, the smallest failing model so far is the answer."""
        original, whole = self.capture(case, seed)
        search = self.start_search(case, seed, whole, original)
        reduction = self.conclude(case, seed, whole, original, search, self.within(budget, search.run))
        if explain:
            self._say("looking for the culprit")
            reduction.explanation = self.explain(case, seed, search)
        return reduction

    def start_search(self, case: Case, seed: int, whole: Sketch, original: Result) -> Search:
        self._attempts = 0
        # Whether a smaller model gets past the failing stage is all that needs to be known.
        attempt = partial(self._attempt, case, seed, DEFAULT_STAGES[: STAGES.index(original.stage) + 1])
        return Search(whole, original, attempt, lambda sketch: self._say(_size(sketch)))

    def within(self, budget: float, shrink: Callable[[], None]) -> bool:
        """Runs a part of a search, and says whether it came to its end."""
        self._deadline = time.monotonic() + budget
        try:
            shrink()
        except (_OutOfTime, KeyboardInterrupt):
            return False
        except NotFaithful as error:
            raise NotReduced(
                "No faithful script can be written: the failure comes and goes, or depends on more than the "
                f"exported graph. Run again as plain ATen calls, that graph gives {_outcome(error.args[0])}"
            ) from None
        finally:
            self._deadline = None
        return True

    def explain(self, case: Case, seed: int, search: Search) -> Explanation:
        return find_culprit(self.pool, self._job(case, seed, DEFAULT_STAGES, search.sketch), search.result)

    def conclude(
        self, case: Case, seed: int, whole: Sketch, original: Result, search: Search, finished: bool
    ) -> Reduction:
        """Gathers what a script needs, once the search has ended."""
        wrong_numbers = original.stage == "compare" or (original.stage, original.at_fault) == ("quantize", "quantizer")
        check = self._check(case, seed, search) if wrong_numbers else ""
        if self._flow.adapt_inputs or "quantize" in self._flow.stages:
            search.sketch = self._as_fed(case, seed, search.sketch)
        return Reduction(
            case=case,
            flow=self._flow,
            seed=seed,
            original=original,
            operators_before=len(whole.operators),
            sketch=search.sketch,
            result=search.result,
            graph_is_minimal=search.graph_is_minimal,
            finished=finished,
            attempts=self._attempts,
            check=check,
            timeout=self._timeout or max(case.timeout or 0.0, self._flow.timeout),
        )

    def _tick(self) -> None:
        self._callers_tick()
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise _OutOfTime

    def capture(self, case: Case, seed: int) -> tuple[Result, Sketch]:
        """Run a case that fails, and return its result and its model as plain data."""
        stages = (*DEFAULT_STAGES[:2], (_CAPTURE, send_sketch), *DEFAULT_STAGES[2:])
        listener = Listener()
        result = self.pool.run_once(Job(case, self._given_flow, seed, stages), listener=listener)
        outcome = _outcome(result)
        if result.stage == _CAPTURE:
            raise NotReduced(f"No faithful script can be written: {first_line(result.message)}")
        if result.verdict not in FAILING:
            raise NotReduced(f"Nothing to reduce: with seed {seed} the verdict is {outcome}")
        if result.verdict == "unmet" or (result.verdict == "quant_loss" and CAME_QUANTIZED in result.tags):
            raise NotReduced(f"Nothing to reduce, since the backend's program is right: {outcome}")
        if result.verdict == "invalid" or SKETCH not in listener.attachments:
            raise NotReduced(f"Nothing to reduce, since the case fails before the flow has any part in it: {outcome}")
        sketch: Sketch = listener.attachments[SKETCH]
        if not sketch.is_valid():
            raise NotReduced("No faithful script can be written: the exported graph does not run as plain ATen calls.")
        self._flow = self._given_flow
        if listener.attachments[CHECKS_IR] and not self._flow.compile_config:
            self._flow = replace(self._flow, compile_config=_default_config)
        self._say(outcome)
        self._say(_size(sketch))
        return result, sketch

    def _attempt(
        self, case: Case, seed: int, stages: StageList, sketch: Sketch, listener: Listener | None = None
    ) -> Result:
        self._tick()
        self._attempts += 1
        return self.pool.run_once(self._job(case, seed, stages, sketch), listener=listener)

    def _job(self, case: Case, seed: int, stages: StageList, sketch: Sketch) -> Job:
        # Without its trace, which can be large.
        bare = Sketch(sketch.steps, sketch.outputs, sketch.constants, sketch.samples, sketch.calibration)
        smaller = Case(case.id, partial(build_subject, bare), timeout=case.timeout)
        return Job(smaller, self._flow, seed, stages, traced=False)

    def _as_fed(self, case: Case, seed: int, sketch: Sketch) -> Sketch:
        """Return the sketch with its inputs as the flow has changed them."""
        stages = DEFAULT_STAGES[: 3 if "quantize" in self._flow.stages else 1]
        listener = Listener()
        self._attempt(case, seed, (*stages, ("send", send_samples)), sketch, listener)
        if SAMPLES not in listener.attachments or sketch.named_methods:
            return sketch

        def named(rows: Sequence[Inputs]) -> list[Values]:
            return [dict(zip(sketch.samples[0], row, strict=True)) for row in rows]

        samples, calibration = listener.attachments[SAMPLES]
        return replace(sketch, samples=named(samples), calibration=named(calibration))

    def _check(self, case: Case, seed: int, search: Search) -> str:
        """Return the source of the comparison that the script makes."""
        at = STAGES.index(search.result.stage)
        stages = (*DEFAULT_STAGES[:at], ("send", send_outputs), DEFAULT_STAGES[at])
        listener = Listener()
        result = self._attempt(case, seed, stages, search.sketch, listener)
        heard = listener.attachments
        if OUTPUTS not in heard:
            raise NotReduced(f"No faithful script can be written: the failure comes and goes ({result.verdict} now).")
        return check_source(heard[OUTPUTS], search.result, heard.get(REWRITTEN_OUTPUTS))


def _default_config() -> Any:
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig()


def _outcome(result: Result) -> str:
    text = verdict_at(result.verdict, result.stage if result.verdict in FAILING else "")
    return f"{text}: {first_line(result.message)}" if result.message else text


def _size(sketch: Sketch) -> str:
    samples = f", {count(len(sketch.samples), 'sample')}" if len(sketch.samples) > 1 else ""
    return f"{count(len(sketch.operators), 'operator')}, {count(sketch.elements, 'element')}{samples}"
