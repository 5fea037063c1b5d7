"""`TestFlow`, a backend with one way to lower for it, and `Trial`, one case on its way through such a flow."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from etsuite.flow.products import Split
from etsuite.flow.progress import Progress
from etsuite.flow.runners import DelegateModel, HostRuntime
from etsuite.flow.steps import FACTORIES, USUAL_STEPS, Step, arguments_of
from etsuite.reports.results.record import STAGES, Evidence, Result
from etsuite.steps.delegate_models import Delegate

if TYPE_CHECKING:
    from etsuite.cases.case import Case, Subject

Stage = Callable[["Trial"], None]
PRECISIONS = ("float32", "float16", "bfloat16")


class Runner(Protocol):
    """Executes a lowered program, in the worker.

    It has a `step`: a plain function that the run stage calls, and that a repro script gets the source of. Where the
    function depends on the program, `step_for(result)` returns it. A runner that needs the whole trial has
    `run(trial, samples)`, which the stage then calls instead. It may also have a `name` for the results.
    """

    @property
    def evidence(self) -> Evidence: ...

    def unavailable(self, trial: Trial) -> str | None:
        """Return why this machine cannot execute the program, which makes the verdict `lowered`; or None."""


@dataclass(frozen=True)
class Limit:
    """Something that a backend does not claim to do. It is checked once the case has exported."""

    reason: str
    applies: Callable[[Trial], bool]


@dataclass(frozen=True)
class DelegateFacts:
    """What the delegates of a finished .pte say of themselves."""

    target: str = ""  # what they were compiled for. A file is refused unless the flow compiles for the same
    is_quantized: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LogPatterns:
    """Regular expressions that find the reason for a failure in what a backend printed."""

    noise: Sequence[str] = ()  # lines of ExecuTorch's runtime log that are no complaint
    complaints: Sequence[str] = ()  # lines of the backend's own tools that are one
    errors: Sequence[str] = ()  # exceptions that leave their reason to the log


@dataclass(frozen=True)
class Requirement:
    """Something that a flow needs. `met` is asked in the pytest process, so it must import no backend."""

    what: str
    mend: str
    met: Callable[[], bool]
    to_run_only: bool = False  # without it the flow still lowers


def needs_module(module: str, mend: str) -> Requirement:
    """A requirement on a top-level Python package."""
    return Requirement(f"the package {module}", mend, lambda: importlib.util.find_spec(module) is not None)


@dataclass(frozen=True)
class Option:
    """A keyword argument of a flow's factory. The first of its `choices` is the default."""

    name: str
    choices: Sequence[Any]
    description: str = ""

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f"name={self.name!r} must be an identifier")
        if isinstance(self.choices, str) or not self.choices:
            raise TypeError(f"choices={self.choices!r}: give a list of values, with the default first")

    @property
    def spellings(self) -> list[str]:
        return [str(choice).lower() if isinstance(choice, bool) else str(choice) for choice in self.choices]


@dataclass(frozen=True)
class TestFlow:
    """Every factory is called in a worker, afresh for each case. docs/flows.md describes the fields."""

    __test__ = False

    name: str
    _: KW_ONLY
    backend: str
    partitioner: Callable[[], Any] | None = None
    quantizer: Callable[[], Any] | None = None
    passes: Callable[[], Sequence[Any]] | None = None
    compile_config: Callable[[], Any] | None = None
    runner: Runner = field(default_factory=HostRuntime)
    adapt_inputs: Callable[[Subject], Subject] | None = None
    steps: Mapping[str, Step] = field(default_factory=dict)
    stages: Mapping[str, Stage] = field(default_factory=dict)
    split: Callable[[Any, Any], Split] | None = None  # for a backend that rewrites operators, and has no delegate
    measure: Callable[[Path], Mapping[str, float]] | None = None  # reads the metrics that lowering left in a folder
    precision: str = "float32"
    rounds_like_graph: bool = True  # False for a backend that skips or moves the roundings of a quantized graph
    strict: bool = False
    serialize: bool = True
    portable_fallback: bool = True
    quantized_io: bool = False
    several_methods: bool | None = None  # whether it takes such programs; by default, if it has nothing of its own
    timeout: float = 120.0  # seconds for a small case. A larger model gets more
    limits: Sequence[Limit] = ()
    output_dtypes: Mapping[str, str] = field(default_factory=dict)  # the model's dtype -> the one that it returns
    intended_rewrites: Sequence[Limit] = ()
    requires: Sequence[Requirement] = ()
    env: Callable[[], Mapping[str, str]] = dict
    tools: Callable[[], Mapping[str, str]] = dict
    processor: Callable[[], str] = str  # names what of this machine's processor decides the flow's numbers
    log_patterns: LogPatterns = field(default_factory=LogPatterns)
    data_keys: Callable[[bytes], Sequence[str]] | None = None  # the weights that a delegate's bytes ask for by name
    read_delegates: Callable[[Sequence[Delegate]], DelegateFacts] | None = None  # for `etsuite check FILE.pte`
    recipe: Callable[[TestFlow], str] | None = None
    dialect: Callable[[], Any] | None = None  # makes an etsuite.explain.dialect.Dialect
    preload: Callable[[TestFlow], None] | None = None
    packages: Sequence[str] = ()  # the backend's own, whose lines are traced; by default they follow from `backend`
    aliases: Sequence[str] = ()
    expectations: Path | None = None
    known_failures: Mapping[str, str] = field(default_factory=dict)  # text in a case's id -> why it fails
    description: str = ""
    options: Sequence[Option] = ()  # `with_options` sets these two
    factory: Callable[..., TestFlow] | None = None

    def __post_init__(self) -> None:
        for name in (self.name, *self.aliases):
            if not re.fullmatch(r"[\w.:+=-]+", name):
                raise ValueError(f"name={name!r}: use letters, digits and any of _ . : + = -")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision={self.precision!r}: choose from {', '.join(PRECISIONS)}")
        for option in FACTORIES:
            value = getattr(self, option)
            if value is not None and (not callable(value) or _is_built(value)):
                raise TypeError(f"{option}= takes a function or class that makes one, not a {type(value).__name__}")
        if unknown := set(self.stages) - set(STAGES):
            raise ValueError(f"stages= has no {sorted(unknown)[0]!r}; the stages are {', '.join(STAGES)}")
        for name, step in self.steps.items():
            if name not in USUAL_STEPS:
                raise ValueError(f"steps= has no {name!r}; the steps are {', '.join(USUAL_STEPS)}")
            arguments_of(name, step)
        if not any(hasattr(self.runner, way) for way in ("step", "step_for", "run")):
            raise TypeError(f"runner= needs a step or a run method, and a {type(self.runner).__name__} has neither")
        if isinstance(self.packages, str):
            raise TypeError(f"packages= takes a list of names, such as [{self.packages!r}]")
        if self.quantized_io and not self.quantize:
            raise ValueError("quantized_io=True needs a quantizer")

    @property
    def quantize(self) -> bool:
        return self.quantizer is not None or "quantize" in {*self.stages, *self.steps}

    @property
    def is_delegated(self) -> bool:
        """False for a flow that delegates nothing by design."""
        return self.partitioner is not None or "lower" in {*self.stages, *self.steps}

    @property
    def takes_methods(self) -> bool:
        if self.several_methods is not None:
            return self.several_methods
        has_own_parts = self.stages or self.steps or self.quantized_io or self.adapt_inputs
        return not has_own_parts and isinstance(self.runner, HostRuntime | DelegateModel)

    def step(self, name: str) -> Step:
        return self.steps.get(name) or USUAL_STEPS[name]

    def call_step(self, name: str, **given: Any) -> Any:
        """Call the step with the arguments that it asks for. The flow's factories make those that are not given."""
        step = self.step(name)
        made = {key: given[key] if key in given else self._make(key) for key in arguments_of(name, step)}
        return step(**made)

    def _make(self, field: str) -> Any:
        factory = getattr(self, field)
        return factory() if factory else None

    def missing(self) -> list[Requirement]:
        return [requirement for requirement in self.requires if not requirement.met()]

    def __str__(self) -> str:
        return self.name


class Trial(Progress):
    """One case on its way through one flow. Each stage reads the earlier products from it, and adds its own."""

    def __init__(
        self,
        case: Case,
        flow: TestFlow,
        result: Result,
        workdir: Path,
        *,
        attach: Callable[[str, Any], None] = lambda name, value: None,
        read_log: Callable[[], str] = str,
    ) -> None:
        super().__init__(case, result, workdir)
        self.flow = flow
        self.time_limit = flow.timeout  # seconds for the case, without etsuite's own work. Then its worker is killed
        self.attach = attach  # sends a named value to whoever runs the job, at once, so that it outlives a crash
        self.read_log = read_log  # all that the worker has printed for this case, native code included
        self.extras: dict[str, Any] = {}  # for a flow's own stages and runner

    def __repr__(self) -> str:
        return f"<Trial of {self.case.id} on {self.flow.name}, at {self.result.stage or 'its start'}>"

    @property
    def split(self) -> Split:
        lowering = self.require_lowering("split")
        if lowering.split:
            return lowering.split
        if not self.flow.is_delegated:
            return Split(lowering.on_cpu, [], acted=True)
        return Split(lowering.delegated, lowering.on_cpu, acted=bool(lowering.delegated))

    @property
    def backend_acted(self) -> bool:
        """The backend took some real work, or the flow delegates nothing by design."""
        return self.split.acted if self.lowering else not self.flow.is_delegated

    def note_runner(self, runner: Runner) -> None:
        """Say what executes the program. A runner that hands it to another one calls this again."""
        name = getattr(runner, "name", type(runner).__name__)
        self.note_execution(evidence=runner.evidence, runner=name, followed_plan=runner.evidence != "reference")


def _is_built(value: Any) -> bool:
    """A partitioner instance is callable too, so calling it as a factory would fail obscurely."""
    return not isinstance(value, type) and hasattr(value, "partition")
