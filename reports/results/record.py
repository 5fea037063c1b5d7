"""What a run stores: one `Result` for each case and flow, with its verdict, and one `RunInfo`."""

from typing import Annotated, Literal, NamedTuple, get_args

import msgspec

from etsuite.operator_facts import short_op
from etsuite.reports.results.changes import LOSSES, WORSE_FIGURES, Change

FORMAT_VERSION = 3

Verdict = Literal[
    "pass", "fallback", "lowered", "unsupported", "imprecise", "mismatch", "quant_loss", "unmet",
    "error", "crash", "timeout", "flaky", "invalid", "not_run",
]  # fmt: skip

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING = frozenset(VERDICTS) - {"pass", "fallback", "lowered", "unsupported"}
OUT_OF_BOUNDS = frozenset({"imprecise", "mismatch"})  # the program disagrees with its graph
WRONG_NUMBERS = OUT_OF_BOUNDS | {"quant_loss"}
TAKEN = frozenset({"pass", "lowered"})  # the backend took the case, and nothing was found wrong

Key = tuple[str, str]  # a flow and a case
Evidence = Literal["runtime", "emulator", "reference", "device", "none"]
Direction = Literal["higher", "lower"]
AtFault = Literal["", "case", "export", "quantizer", "backend", "portable kernel", "etsuite"]

STAGES = ("build", "reference", "quantize", "export", "lower", "serialize", "run", "compare")
STRETCHES = "stretches"  # follows the stages for a deep model. It has its time, and is never the stage of a verdict
_LOST = {"delegation_lost": "delegation", "quantization_lost": "quantization", "not_executed": "execution"}
OLD_FAULT = "an old fault: it does no better on the backend's recorded text"  # as a result's `known`
AFTER_QUANTIZING = "already after quantizing,"  # starts the message of a fault that the quantized graph has too


class QuantParams(msgspec.Struct, frozen=True):
    scale: float
    zero_point: int


class Culprit(msgspec.Struct, frozen=True):
    """The code that a failure is put down to."""

    name: str  # a pass, a visitor or a function
    file: str  # from its top-level package on, so that it is the same on every machine: "executorch/exir/memory.py"
    line: int
    confirmed: bool  # an experiment showed it. Otherwise it is a suspect, or the place where an error was raised


class Figures(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What the gate holds a case to, beside its verdict."""

    snr_db: float | None = None
    bound_ratio: Annotated[float, msgspec.Meta(gt=0)] | None = None  # of wrong numbers
    unequal_elements: Annotated[int, msgspec.Meta(gt=0)] | None = None
    pte_bytes: int | None = None
    delegated_ops: int | None = None  # None if there was no delegate
    cpu_ops: int = 0
    not_taken: tuple[str, ...] = ()  # operators that the case is about, and that the delegates lack
    metrics: dict[str, float] = {}
    seeds: tuple[int, ...] = (0,)


class Result(msgspec.Struct, kw_only=True):
    """One case on one flow. docs/reference.md describes every field, and `COLUMNS` says where each is shown."""

    case: str
    flow: str
    verdict: Verdict
    stage: str = ""  # where the verdict was reached: one of STAGES, or a stage that a test added
    message: str = ""  # the root cause
    expected: bool = False  # the baseline lists this outcome
    known: str = ""  # the baseline's reason, when it did
    issue: str = ""  # the baseline's link for that failure
    owner: str = ""
    baseline: str = ""  # the baseline's verdict for this case, if it has one
    baseline_stage: str = ""  # the stage of the baseline's verdict, if that is a failure
    baseline_message: str = ""  # the error that the baseline lists, where this is another
    lost_quantization: bool = False  # the baseline has more of this case quantized
    lost_execution: bool = False  # the user's baseline executed this case, and now nothing, or a weaker runner, does
    changes: list[Change] = []  # against the baseline
    best: Figures | None = None  # what a later run is held to, where that is not this result's own figures
    marked: str = ""  # why its test or its flow says that it may fail
    seed: int | None = None  # where it is not the run's: `etsuite accept` keeps results of earlier runs
    skipped: bool = False  # `unsupported` only because it was not checked here: a package is missing, or a test skipped
    evidence: Evidence = "none"
    runner: str = ""  # the name of what executed the program
    processor: str = ""  # what of the processor decides this flow's numbers, if anything does
    shapes: list[list[list[int] | None]] = []  # for each sample that ran, each input's shape; null for no tensor
    unchecked: list[str] = []  # what the verdict does not cover, in sentences

    at_fault: AtFault = ""  # empty unless the worker saw whose fault it is; reports infer the rest
    culprit: Culprit | None = None
    fault: str = ""  # the id of the catalogued fault that it shows
    fault_title: str = ""
    fault_culprit: Culprit | None = None  # where that fault is caused, which need not be where it raises
    workaround: str = ""  # for that fault
    traceback: str = ""  # of an error as Python prints it, or the Python stack at a crash or a timeout
    output: int | None = None  # the position of the output that is wrong
    layer: str = ""  # of a deep model, the first that the backend gets wrong: "layer1.0.conv2 (conv2d, relu)"
    edits: list[str] = []  # of a failure under --et-changed: the edited places that it came to, the rarest first
    unmet: list[str] = []  # the requirements that it misses: "accuracy>=0.95"
    signal: str = ""  # that ended a crashed process: "SIGSEGV"

    about: list[str] = []  # short names of the operators that the case is about: "softmax"
    credited: list[str] = []  # those of `about` that the backend itself took, whole
    credited_in_float: list[str] = []  # those that it took, but in float on a quantized flow; not in `credited`
    partly_taken: list[str] = []  # those that it took in part, with the rest left on the CPU
    ops: list[str] = []  # ATen overloads before and after core decomposition: "aten.add.Tensor"
    tags: list[str] = []

    snr_db: float | None = None  # against the float model; an exact result is stored as 300
    cosine: float | None = None
    max_error: float | None = None
    mean_error: float | None = None
    bound_ratio: float | None = None  # the largest error over its bound: above 1 fails. A right chain has none
    worst: str = ""  # the worst element, in words
    unequal_elements: int | None = None  # how many integers, indices, NaN or infinities differ, if that is the failure

    stretches: int = 0  # how many layers of a deep model were also judged one by one

    delegates: int = 0
    backends: list[str] = []  # of the delegates, as the runtime names them
    delegated_ops: dict[str, int] = {}  # quantize and dequantize nodes are in neither count
    cpu_ops: dict[str, int] = {}
    eager_ops: list[str] = []  # leftovers that a reference runner evaluated in eager
    quantized_ops: int | None = None  # null on a float flow; 0 where the quantizer left the case in float
    float_ops: int | None = None
    input_quant: list[QuantParams | None] = []
    output_quant: list[QuantParams | None] = []
    metrics: dict[str, float] = {}  # from the flow and the case
    better: dict[str, Direction] = {}  # which way a metric improves, where that was declared

    pte_sha256: str | None = None
    pte_bytes: int | None = None
    seconds: float = 0.0
    stage_seconds: dict[str, float] = {}
    log: str = ""  # the last of the worker's output, for a failure
    command: str = ""  # repeats this case
    explain_command: str = ""  # finds the cause of a failure, if `etsuite explain` can find the case
    update_command: str = ""  # records it, where the user's expectations list a failure that it no longer has
    suite_fault: bool = False  # etsuite's own code raised, or its shortcuts changed the verdict
    suite_error: str = ""  # what etsuite's own code raised

    @property
    def key(self) -> Key:
        return self.flow, self.case

    @property
    def conclusive(self) -> bool:
        """Whether this result says anything about the backend. Only such a result is compared with another."""
        return self.verdict != "not_run" and not self.skipped and not self.suite_fault

    @property
    def raised_in(self) -> Culprit | None:
        """Its culprit, if that is only the place where an error was raised. The cause may lie elsewhere."""
        is_named_by_runner = self.at_fault == "backend" and self.stage in ("run", "compare")
        if self.verdict != "error" or not self.culprit or self.culprit.confirmed or is_named_by_runner:
            return None
        return self.culprit

    @property
    def left_in_float(self) -> bool:
        """It passed or lowered on a quantized flow with nothing quantized, so it shows no support for quantization."""
        # A case of integers alone has nothing to quantize, and nothing in float.
        return self.verdict in TAKEN and self.quantized_ops == 0 and self.float_ops != 0

    @property
    def partly_checked(self) -> bool:
        """Nothing was found wrong, but the verdict does not cover all that the case declares."""
        return bool(self.unchecked) and self.verdict not in FAILING

    @property
    def operators(self) -> set[str]:
        """The short names of all that the case is about, or was seen to hold."""
        return {*self.about, *map(short_op, self.ops)}

    @property
    def taken(self) -> list[str]:
        """The operators of `about` that the backend took, quantized or not."""
        return self.credited + self.credited_in_float

    def has_change(self, *kinds: str) -> bool:
        return any(change.kind in kinds for change in self.changes)

    @property
    def fixed(self) -> bool:
        return self.has_change("fixed")

    @property
    def losses(self) -> list[str]:
        """What fails the run whatever the verdict is: "delegation", "quantization", "execution", or a change's kind."""
        kinds = dict.fromkeys(change.kind for change in self.changes if change.kind in LOSSES)
        return [_LOST.get(kind, kind) for kind in kinds]

    @property
    def is_known_failure(self) -> bool:
        return self.verdict in FAILING and self.expected and not self.suite_fault

    @property
    def is_new_failure(self) -> bool:
        """Whether it fails with no excuse. A fault of etsuite never has one."""
        return self.suite_fault or (self.verdict in FAILING and not self.expected)

    @property
    def fails_run(self) -> bool:
        return self.is_new_failure or bool(self.losses)

    @property
    def is_in_doubt(self) -> bool:
        """It fails the run for its outcome, which a second run can confirm. A missing runner would still be missing."""
        if self.lost_execution:
            return False
        return self.is_new_failure or any(loss not in WORSE_FIGURES for loss in self.losses)

    @property
    def unrecorded(self) -> bool:
        """It fails, and no baseline says what it did before. So the fault may be old."""
        return self.verdict in FAILING and self.conclusive and not self.expected and not self.baseline

    @property
    def wrong_before_lowering(self) -> bool:
        """The quantized graph itself is wrong, whatever a backend makes of it."""
        if self.at_fault:
            return self.at_fault == "quantizer" and self.verdict in WRONG_NUMBERS
        return self.verdict == "quant_loss" or (self.verdict in WRONG_NUMBERS and self.stage == "quantize")


class Column(NamedTuple):
    """Says where reports show a field or a property of `Result`."""

    name: str
    label: str = ""  # with one, it is in the text of a failure, and in the details and the search of the HTML page
    in_results: bool = True  # the `results` table, which is the CSV of `etsuite report`
    in_accuracy: bool = False  # the `accuracy` table, after its own figures


# Every field is stored, and is a column of `load_results`. To show a new one in reports too, add it at the end.
COLUMNS = [
    *map(Column, ["case", "flow", "verdict", "stage", "expected", "evidence", "message"]),
    Column("known", "Known"),
    *map(Column, ["snr_db", "cosine", "max_error", "mean_error", "bound_ratio", "delegates", "quantized_ops"]),
    *map(Column, ["pte_bytes", "seconds", "command", "left_in_float", "skipped", "at_fault"]),
    Column("runner", in_accuracy=True),
    Column("culprit"),
    Column("unchecked"),
    Column("issue", "Issue", in_results=False),
    Column("owner", "Owner", in_results=False),
    Column("layer", "Layer"),
    Column("unmet", in_accuracy=True),
    Column("edits", "Edits that it reaches", in_results=False),
]


class RunInfo(msgspec.Struct, kw_only=True):
    """The contents of run.json."""

    format_version: int = FORMAT_VERSION
    complete: bool = False
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    seed: int = 0
    command: str = ""
    host: dict[str, str] = {}
    packages: dict[str, str] = {}  # name -> version, of packages and tools
    backend_tools: list[str] = []  # those of `packages` that are a backend or its tools
    shortcuts: list[str] = []
    non_delegating: list[str] = []  # flows that delegate nothing by design
    shard: tuple[int, int] | None = None  # (I, N), from 1
    selection: str = ""  # a digest of the whole plan before sharding: equal in shards that belong together
    plan: dict[str, list[str]] = {}  # flow -> case ids; a test's later calls add results named "id#2", "id#3"
    deselected: list[str] = []  # ids of cases that exist, and that the selection left out; `*` ends a family of ids
    left_out: int = 0  # how many selected cases --et-minutes had no time for. They are among `deselected`
    edits: list[str] = []  # of --et-changed: each place that was edited, as FILE:LINE
    unchecked_changes: list[str] = []  # of --et-changed: those that no passing case ran
    narrowed_by: list[str] = []  # arguments that kept cases from being collected, so that `deselected` lacks them
    warnings: list[str] = []  # that every report of the run repeats, such as a baseline that matched nothing
    gaps: list[str] = []  # why the run cannot show that nothing is worse than in its baseline. Any one fails it
    expectations: dict[str, str] = {}  # flow -> the path of its own expectations

    @property
    def is_one_of_several(self) -> bool:
        """Whether the run is a shard that has others beside it."""
        return self.shard is not None and self.shard[1] > 1

    def seed_of(self, result: Result) -> int:
        """Return the seed that a result of this run was made with."""
        return self.seed if result.seed is None else result.seed


class ReportError(Exception):
    """Bad input to a report command, or to `load_results`.

    The message names the file, the line where there is one, and how to fix it.
    """
