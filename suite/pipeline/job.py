"""What the pytest process asks of a worker."""

from dataclasses import dataclass
from typing import Any, Literal

from etsuite.cases.case import Case
from etsuite.flow.definition import Stage, TestFlow
from etsuite.operator_facts import short_op
from etsuite.reports.results.record import STAGES, Result

# A stage without a function is the flow's own.
StageList = tuple[tuple[str, Stage | None], ...]
DEFAULT_STAGES: StageList = tuple((name, None) for name in STAGES)
REWRITTEN_OUTPUTS = "rewritten_outputs"  # an attachment: what a prepared graph gave, if it is not the model
# Attachments for the time limit: the model's size in small cases, and whether etsuite's own work is running.
SIZE, OWN_WORK = "size", "own_work"
UNKNOWN_SIZE = 10.0  # until the model has been built, which may take a download, and exported


@dataclass(frozen=True)
class Job:
    case: Case
    flow: TestFlow
    seed: int = 0
    stages: StageList = DEFAULT_STAGES
    keep_artifacts: str | None = None  # a folder
    traced: bool = True  # if the pool traces the backend's lines at all
    timeout: float | None = None  # seconds, in the place of the case's and the flow's limit
    require: tuple[str, ...] = ()  # requirements, beside those of the case
    cuts: Literal["quantized", "also_float", "nothing"] = "quantized"  # which deep models are judged in stretches too

    def default_limit(self, size: float = 1.0) -> float:
        """Return the seconds that a model of this size gets. The flow's limit is that of a small case."""
        return max(self.case.timeout or 0.0, round(self.flow.timeout * size, 3))

    def time_limit(self, size: float = 1.0) -> float:
        return self.timeout or self.default_limit(size)

    def blank_result(self) -> Result:
        about = list(dict.fromkeys(short_op(op) for op in self.case.ops))
        result = Result(case=self.case.id, flow=self.flow.name, verdict="not_run", about=about)
        result.tags, result.processor = sorted(self.case.tags), self.flow.processor()
        return result


class Listener:
    """Hears from a job while it runs. This one keeps the attachments; a subclass can also show progress."""

    def __init__(self) -> None:
        self.attachments: dict[str, Any] = {}

    def stage_started(self, stage: str) -> None:
        pass

    def will_run_again(self, first: Result) -> None:
        """Hear of a failure, before a second run shows whether it repeats."""

    def attached(self, name: str, value: Any) -> None:
        self.attachments[name] = value
