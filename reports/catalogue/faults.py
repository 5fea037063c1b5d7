"""The catalogue of faults: one entry for each root cause. It explains failures, and never excuses one."""

import importlib.metadata
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from etsuite.reports.catalogue.patterns import Graph, Pattern
from etsuite.reports.results import globs
from etsuite.reports.results.record import FAILING, STAGES, WRONG_NUMBERS, Culprit, ReportError, Result
from etsuite.reports.store.toml_tables import BadKey, convert, parse_tables, read_utf8

OWN_FILE = "etsuite-faults.toml"
VARIABLE = "ETSUITE_FAULTS"
_STAGES = (*STAGES, "test")  # the last is that of a test that fails in its own code
SEVERITIES = {  # the most serious first
    "wrong": "Silent wrong numbers on ordinary inputs",
    "fails": "Failures on ordinary inputs",
    "exotic": "Exotic inputs",
    "limit": "The limits of quantization",
}
# What a fault can take beside its operators. `recognise.twins` has a way to remove each of them from a graph.
TRIGGERS = {
    "neighbour": "another operator before or after",
    "second_reader": "a value that is read twice, or is both read and returned",
    "repeat": "the same operator twice in a row",
    "shared_weight": "a weight that is used twice",
    "state": "a buffer that the model writes",
    "written_input": "an input that the model writes",
    "in_place": "an operator that works in place",
    "unusual_weight": "a weight or a bias that is no trainable parameter",
    "channels_last": "a channels_last tensor",
    "ambiguous_layout": "a channels_last tensor of one channel or one pixel, which is contiguous too",
    "transposed": "an input that is neither contiguous nor channels_last",
    "float16": "a float16 tensor",
    "integers": "a tensor of integers",
    "dynamic": "a dynamic shape",
    "batch": "a batch of more than one",
    "large_mean": "an input whose mean is far larger than its spread",
    "fractions": "an input that is not all whole numbers",
    "negative_index": "a negative index",
    "accumulate": "accumulate=True",
    "output_padding": "output_padding",
    "negative_start": "a negative start",
    "divisor": "divisor_override",
    "alpha": "an alpha or a beta other than 1",
    "ceil_mode": "ceil_mode",
    "dtype": "a dtype argument",
    "stride": "a stride other than 1",
    "broadcast_bias": "a bias that is not one value for each output feature",
    "groups": "several groups",
    "fractional_scale": "a scale factor that is no whole number",
    "default_eps": "an eps of 1e-5",
}

# Says of a trigger whether the failing model has it, and passes without it.
Takes = Callable[[str], bool]


class Fault(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, dict=True):
    """docs/faults.md describes the keys."""

    id: str
    title: str
    severity: str
    flows: Annotated[list[str], msgspec.Meta(min_length=1)]
    culprit: Culprit | None = None  # where it is caused
    fix: str = ""  # the change there that was seen to cure it, in words
    raised: list[str] = []  # the names of the code that raises its error
    suspects: list[str] = []
    cases: list[str] = []
    verdicts: list[str] = []
    stages: list[str] = []
    message: str = ""
    pattern: str = ""
    triggers: list[str] = []
    tags: list[str] = []
    graphs: Annotated[float, msgspec.Meta(ge=0)] = 0  # how many in 1,000 generated graphs hit it
    link: str = ""
    owner: str = ""
    workaround: str = ""

    @cached_property
    def operators(self) -> Pattern | None:
        return Pattern.parse(self.pattern) if self.pattern else None

    def is_on(self, flow: str) -> bool:
        """A flow with options has the faults of the flow that it was made from."""
        names = {flow.lower(), flow.lower().partition("+")[0]}
        return any(globs.matches(glob.lower(), name) for glob in self.flows for name in names)

    def lists(self, case: str) -> bool:
        return any(globs.matches(glob, case) for glob in self.cases)

    def could_give(self, result: Result) -> bool:
        return (
            (not self.verdicts or result.verdict in self.verdicts)
            and (not self.stages or result.stage in self.stages)
            and self.is_on(result.flow)
            and bool(re.search(self.message, result.message))
            and (not self.raised or not result.raised_in or result.raised_in.name in self.raised)
        )

    @property
    def can_be_recognised(self) -> bool:
        """Whether it says enough to claim a case that it does not list. A message alone proves nothing."""
        return bool(self.pattern or self.tags or (self.message and (self.raised or self.culprit or self.triggers)))

    def has_operators_of(self, result: Result, graph: Graph | None) -> bool:
        """Return whether a model has its operators. Without a graph, they need not be connected."""
        if not self.operators:
            return True
        return self.operators.is_in(graph) if graph else self.operators.could_be_among(result.operators)

    def shows_in(self, result: Result, blamed: Collection[str], graph: Graph | None, takes: Takes | None) -> bool:
        """Return whether a case that it does not list shows it. Without `takes`, no trigger can be shown."""
        if not self._fits(result, blamed, graph):
            return False
        if self.triggers and not (takes and any(map(takes, self.triggers))):
            return False
        tags = [tag for tag in self.tags if tag in result.tags]
        if takes:
            tags = [tag for tag in tags if tag not in TRIGGERS or takes(tag)]
        return bool(tags) or not self.tags

    def _fits(self, result: Result, blamed: Collection[str], graph: Graph | None) -> bool:
        """Compare all that needs no twin."""
        if not self.can_be_recognised or not self.has_operators_of(result, graph):
            return False
        names = {*self.raised, *self.suspects, *([self.culprit.name] if self.culprit else [])}
        if self.tags or not names.isdisjoint(blamed):
            return True
        if result.verdict in WRONG_NUMBERS:
            return bool(self.triggers) and not blamed  # where no culprit was found, the trigger tells
        return sum(map(bool, (self.message, self.pattern, self.triggers))) >= 2


class Catalogue:
    def __init__(self, *files: Sequence[Fault]) -> None:
        """A fault of a later file goes before those of the earlier ones, and replaces one with the same id."""
        self._faults = {fault.id: fault for faults in files for fault in faults}
        self._files = [[fault for fault in faults if self._faults[fault.id] is fault] for faults in reversed(files)]

    def ranked(self) -> list[Fault]:
        order = list(SEVERITIES)
        return sorted(self._faults.values(), key=lambda fault: (order.index(fault.severity), -fault.graphs))

    def get(self, fault_id: str) -> Fault | None:
        return self._faults.get(fault_id)

    def candidates(self, result: Result, graph: Graph | None = None) -> list[Fault]:
        """Return the faults that experiments could show a failure to be."""
        faults = [fault for faults in self._possible(result) for fault in faults]
        return [fault for fault in faults if fault.can_be_recognised and fault.has_operators_of(result, graph)]

    def recognise(
        self, result: Result, blamed: Collection[str] = (), graph: Graph | None = None, takes: Takes | None = None
    ) -> Fault | None:
        """Return the fault that a failure shows. Within a file, one that lists the case goes first.

        `blamed` has the names of the code that `explain` suspects. `graph` is the shrunken model, if there is one.
        """
        names = {*blamed, *([result.culprit.name] if result.culprit else [])}
        names |= {part for name in names for part in name.split(", in ")}  # a helper is named with the pass that ran it
        for possible in self._possible(result):
            for fault in possible:
                if fault.lists(result.case):
                    return fault
            for fault in possible:
                if fault.shows_in(result, names, graph, takes) and (graph or not _has_rival(fault, possible, result)):
                    return fault
        return None

    def label(self, result: Result) -> Result:
        """Write into a result what is known of its fault. One that has none gets the fault that lists its case."""
        listing = (fault for faults in self._possible(result) for fault in faults if fault.lists(result.case))
        fault = self.get(result.fault) or next(listing, None)
        result.fault, result.fault_title, result.workaround, result.fault_culprit = "", "", "", None
        if fault:
            result.fault, result.fault_title = fault.id, fault.title
            result.workaround, result.fault_culprit = fault.workaround, fault.culprit
        return result

    def _possible(self, result: Result) -> list[list[Fault]]:
        """Return the faults of each file that can give this verdict and message."""
        if result.verdict not in FAILING or not result.conclusive:
            return []
        return [[fault for fault in faults if fault.could_give(result)] for faults in self._files]


def _has_rival(fault: Fault, possible: Sequence[Fault], result: Result) -> bool:
    """Return whether the whole model has the operators of another fault with this message. Either may be bystanders."""
    others = (other for other in possible if other is not fault and other.message and other.can_be_recognised)
    return bool(fault.message) and any(other.has_operators_of(result, None) for other in others)


def load_catalogue() -> Catalogue:
    """Read the built-in faults, then those of other plugins, of the working folder and of ETSUITE_FAULTS."""
    return Catalogue(*map(read_faults, _paths()))


def _paths() -> Iterator[Path]:
    entries = importlib.metadata.entry_points(group="etsuite.faults")
    for entry in sorted(entries, key=lambda entry: not entry.module.startswith("etsuite.")):
        try:
            path = Path(entry.load())
        except Exception as error:
            raise ReportError(f"the plugin {entry.name} gives no path of a catalogue: {entry.value}: {error}") from None
        yield from sorted(path.glob("*.toml")) if path.is_dir() else [path]
    if os.path.exists(OWN_FILE):
        yield Path(OWN_FILE)
    yield from map(Path, filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))


def read_faults(path: Path) -> list[Fault]:
    ids: dict[str, str] = {}

    def make(table: dict[str, Any], where: str) -> Fault:
        fault = _fault(table)
        if (first := ids.setdefault(fault.id, where)) != where:
            raise BadKey("id", f"the fault in {first} has the id {fault.id} too. Rename one.")
        return fault

    return parse_tables(read_utf8(path, "a catalogue of faults"), path, "fault", make)


def _fault(table: dict[str, Any]) -> Fault:
    fault = convert(
        table, Fault, f"A fault has the keys {', '.join(Fault.__struct_fields__)}. It needs the first four."
    )
    fault.id, fault.severity = fault.id.lower(), fault.severity.lower()
    if not re.fullmatch(r"\w[\w.-]*", fault.id):
        raise BadKey("id", f"{fault.id!r} is no id. Use letters, digits and any of _ . -")
    if fault.severity not in SEVERITIES:
        raise BadKey("severity", f"{fault.severity!r} is no severity. Use one of {', '.join(SEVERITIES)}.")
    choices = {
        "verdicts": ("failure", sorted(FAILING)),
        "stages": ("stage", _STAGES),
        "triggers": ("trigger", TRIGGERS),
    }
    for key, (noun, allowed) in choices.items():
        words = [word.lower() for word in getattr(fault, key)]
        setattr(fault, key, words)
        for word in words:
            if word not in allowed:
                raise BadKey(key, f"{word!r} is no {noun}. Use some of {', '.join(allowed)}.")
    if fault.fix and not (fault.culprit and fault.culprit.confirmed):
        raise BadKey("fix", "a fix proves a culprit. Give the `culprit`, with confirmed = true.")
    try:
        re.compile(fault.message)
    except re.error as error:
        raise BadKey("message", f"not a regular expression: {error}.") from None
    try:
        _ = fault.operators
    except ValueError as error:
        raise BadKey("pattern", f"{error}.") from None
    return fault
