"""What a run stores: one `Result` per case and flow, and one `RunInfo`."""

from typing import Literal, get_args

import msgspec

FORMAT_VERSION = 1

Verdict = Literal[
    "pass", "fallback", "lowered", "unsupported", "imprecise", "mismatch", "quant_loss",
    "error", "crash", "timeout", "flaky", "invalid", "not_run",
]  # fmt: skip
Evidence = Literal["runtime", "emulator", "reference", "device", "none"]
AtFault = Literal["", "case", "export", "quantizer", "backend", "portable kernel", "etsuite"]

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING = frozenset(VERDICTS) - {"pass", "fallback", "lowered", "unsupported"}
STAGES = ("build", "reference", "quantize", "export", "lower", "serialize", "run", "compare")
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


class Result(msgspec.Struct, kw_only=True):
    """One case on one flow. docs/reference.md describes every field."""

    case: str
    flow: str
    verdict: Verdict
    stage: str = ""  # where the verdict was reached: one of STAGES, or a stage that a test added
    message: str = ""  # the root cause
    expected: bool = False  # the baseline foresaw this verdict at this stage
    known: str = ""  # the baseline's reason, when it did
    baseline: str = ""  # the baseline's verdict for this case, if it has one
    evidence: Evidence = "none"
    shapes: list[list[list[int] | None]] = []  # for each sample that ran, each input's shape; null for no tensor
    unchecked: list[str] = []  # what the verdict does not cover, in sentences

    at_fault: AtFault = ""  # empty unless the worker saw whose fault it is; reports infer the rest
    culprit: Culprit | None = None
    traceback: str = ""  # of an error as Python prints it, or the Python stack at a crash or a timeout
    output: int | None = None  # the position of the output that is wrong
    signal: str = ""  # that ended a crashed process: "SIGSEGV"

    about: list[str] = []  # short names of the operators that the case is about: "softmax"
    credited: list[str] = []  # those of `about` that the backend itself took, whole
    ops: list[str] = []  # ATen overloads before and after core decomposition: "aten.add.Tensor"
    tags: list[str] = []

    snr_db: float | None = None  # against the float model; an exact result is stored as 300
    cosine: float | None = None
    max_error: float | None = None
    mean_error: float | None = None
    bound_ratio: float | None = None  # the largest error over its bound: above 1 fails
    worst: str = ""  # the worst element, in words

    delegates: int = 0
    delegated_ops: dict[str, int] = {}  # quantize and dequantize nodes are in neither count
    cpu_ops: dict[str, int] = {}
    eager_ops: list[str] = []  # leftovers that a reference runner evaluated in eager
    quantized_ops: int | None = None  # null on a float flow; 0 where the quantizer left the case in float
    float_ops: int | None = None
    input_quant: list[QuantParams | None] = []
    output_quant: list[QuantParams | None] = []
    metrics: dict[str, float] = {}  # "vela_cycles", "vela_sram_bytes", "vela_flash_bytes", "top1_agreement", ...

    pte_sha256: str | None = None
    pte_bytes: int | None = None
    seconds: float = 0.0
    stage_seconds: dict[str, float] = {}
    log: str = ""  # the last of the worker's output, for a failure
    command: str = ""  # repeats this case
    suite_fault: bool = False  # etsuite's own code raised, or its shortcuts changed the verdict
    suite_error: str = ""  # what etsuite's own code raised

    @property
    def key(self) -> tuple[str, str]:
        return self.flow, self.case

    @property
    def lost_delegation(self) -> bool:
        """The baseline has the backend taking this case, and now it does not."""
        took = self.baseline in ("pass", "lowered") or (self.baseline == "fallback" and self.verdict == "unsupported")
        return took and self.verdict in ("fallback", "unsupported")

    @property
    def fails_run(self) -> bool:
        return self.suite_fault or self.lost_delegation or (self.verdict in FAILING and not self.expected)

    @property
    def wrong_before_lowering(self) -> bool:
        """The quantized graph itself is wrong, whatever a backend makes of it."""
        return self.verdict == "quant_loss" or self.message.startswith(AFTER_QUANTIZING)

    @property
    def fixed(self) -> bool:
        return self.baseline in FAILING and self.verdict in ("pass", "fallback")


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
    shortcuts: list[str] = []
    non_delegating: list[str] = []  # flows that delegate nothing by design
    shard: tuple[int, int] | None = None  # (I, N), from 1
    selection: str = ""  # a digest of the whole plan before sharding: equal in shards that belong together
    plan: dict[str, list[str]] = {}  # flow -> case ids; a test's later calls add results named "id#2", "id#3"


class ReportError(Exception):
    """Bad input to a report command. The message names the file, the line where there is one, and the mend."""


def short_op(name: str) -> str:
    """The name that people use for an operator: `aten._softmax.default` and `Softmax` are both `softmax`."""
    parts = name.strip().lower().replace("::", ".").removeprefix("torch.ops.").split(".")
    return (parts[1] if len(parts) > 2 or (len(parts) == 2 and parts[0] in ("aten", "torch")) else parts[0]).strip("_")
