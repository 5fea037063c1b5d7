"""The catalogue of faults: one entry for each root cause. It explains failures, and never excuses one."""

import importlib.metadata
import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from . import globs
from .patterns import Graph, Pattern
from .record import FAILING, Culprit, ReportError, Result
from .toml_tables import BadKey, convert, parse_tables, read_utf8
from .verdicts import WRONG_NUMBERS

OWN_FILE = "etsuite-faults.toml"
VARIABLE = "ETSUITE_FAULTS"
SEVERITIES = {  # the most serious first
    "wrong": "Silent wrong numbers on ordinary inputs",
    "fails": "Failures on ordinary inputs",
    "exotic": "Exotic inputs",
    "limit": "The limits of int8",
}


class Fault(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, dict=True):
    """docs/faults.md describes the keys."""

    id: str
    title: str
    severity: str
    flows: Annotated[list[str], msgspec.Meta(min_length=1)]
    culprit: Culprit | None = None
    suspects: list[str] = []
    cases: list[str] = []
    verdicts: list[str] = []
    stages: list[str] = []
    message: str = ""
    pattern: str = ""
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
        )

    def shows_in(self, result: Result, blamed: Collection[str], graph: Graph | None) -> bool:
        """In a case that it does not list. A message alone proves nothing, since several faults can share one."""
        if self.tags and set(self.tags).isdisjoint(result.tags):
            return False
        if pattern := self.operators:
            if not (pattern.is_in(graph) if graph else pattern.could_be_among(result.operators)):
                return False
        elif not self.tags and not (self.message and self.culprit):
            return False
        names = {*self.suspects, *([self.culprit.name] if self.culprit else [])}
        if not names.isdisjoint(blamed):
            return True
        if result.verdict in WRONG_NUMBERS and not self.tags:
            return False
        return bool(self.tags or (self.message and pattern))


class Catalogue:
    def __init__(self, faults: Sequence[Fault] = ()) -> None:
        """Of two faults with one id, the later counts. Where two fit a failure, the earlier does."""
        self._faults = list({fault.id: fault for fault in faults}.values())

    def ranked(self) -> list[Fault]:
        order = list(SEVERITIES)
        return sorted(self._faults, key=lambda fault: (order.index(fault.severity), -fault.graphs))

    def recognise(self, result: Result, blamed: Collection[str] = (), graph: Graph | None = None) -> Fault | None:
        """`blamed` has the names of the code that `explain` suspects. `graph` is the model's, where that is at hand."""
        if result.verdict not in FAILING or not result.conclusive:
            return None
        possible = [fault for fault in self._faults if fault.could_give(result)]
        listed = (fault for fault in possible if fault.lists(result.case))
        names = {*blamed, *([result.culprit.name] if result.culprit else [])}
        return next(listed, None) or next((f for f in possible if f.shows_in(result, names, graph)), None)

    def label(self, result: Result) -> Result:
        fault = self.recognise(result)
        result.fault, result.fault_title = (fault.id, fault.title) if fault else ("", "")
        return result


def load_catalogue() -> Catalogue:
    """Those of the `etsuite.faults` entry points, then the working folder's, then those that ETSUITE_FAULTS names."""
    return Catalogue([fault for path in _paths() for fault in read_faults(path)])


def _paths() -> Iterator[Path]:
    for entry in importlib.metadata.entry_points(group="etsuite.faults"):
        try:
            yield Path(entry.load())
        except Exception as error:
            raise ReportError(f"the plugin {entry.name} gives no path of a catalogue: {entry.value}: {error}") from None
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
    fault.verdicts, fault.stages = ([word.lower() for word in words] for words in (fault.verdicts, fault.stages))
    if not re.fullmatch(r"\w[\w.-]*", fault.id):
        raise BadKey("id", f"{fault.id!r} is no id. Use letters, digits and any of _ . -")
    if fault.severity not in SEVERITIES:
        raise BadKey("severity", f"{fault.severity!r} is no severity. Use one of {', '.join(SEVERITIES)}.")
    if unknown := [verdict for verdict in fault.verdicts if verdict not in FAILING]:
        raise BadKey("verdicts", f"{unknown[0]!r} is no failure. Use some of {', '.join(sorted(FAILING))}.")
    try:
        re.compile(fault.message)
    except re.error as error:
        raise BadKey("message", f"not a regular expression: {error}.") from None
    try:
        _ = fault.operators
    except ValueError as error:
        raise BadKey("pattern", f"{error}.") from None
    return fault
