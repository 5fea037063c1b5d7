"""All that a fuzzing run knows. It is saved after every graph, so that the run can be stopped and resumed."""

import os
from pathlib import Path

import msgspec

from etsuite.flow.registry import UsageError
from etsuite.reports.catalogue.patterns import Node, Pattern, family
from etsuite.reports.results.record import Culprit, ReportError, Result
from etsuite.reports.store.files import replace_file, writing

STATE_FILE = "fuzz.json"
FINDINGS_FILE = "findings.json"
CALLS = "calls"  # as the only option: generated calls of single operators, in the place of networks
_FORMAT = 1
_GRAPHS_PER_SEED = 1_000_000


class Cause(msgspec.Struct, kw_only=True):
    number: int
    result: Result  # of the shrunken graph
    graphs: list[dict[str, Node]]  # every shrunken graph that showed it. The script has the first
    culprit: Culprit | None = None
    shows_in: Culprit | None = None  # the pass or visitor in which it shows, if the culprit is other code
    suspects: list[str] = []
    is_minimal: bool = False  # the first graph fails only with all its operators
    triggers: list[str] = []  # those without which it passes
    cases: list[str] = []  # the graphs that hit it
    fault: str = ""  # its id in the catalogue, if it is there
    title: str = ""
    script: str = ""  # the file's name
    problem: str = ""  # why there is no script that is known to show it

    @property
    def key(self) -> str:
        """Names the cause within its run. Causes with the same catalogued fault have the same key."""
        return self.fault or str(self.number)

    @property
    def patterns(self) -> list[Pattern]:
        return [Pattern.of(graph) for graph in self.graphs]

    @property
    def families(self) -> set[str]:
        return {family(node.operator) for node in self.graphs[0].values()}


class Settings(msgspec.Struct):
    """What a resumed run must share with its start."""

    flow: str
    seed: int
    options: tuple[str, ...]
    versions: dict[str, str]

    def by_name(self) -> dict[str, object]:
        return {"--flow": self.flow, "--seed": self.seed, "the options": list(self.options), **self.versions}


class State(msgspec.Struct, kw_only=True):
    format: int = _FORMAT
    settings: Settings
    drawn: int = 0  # how many of the seed's graphs have been looked at
    unfinished: list[int] = []  # the numbers of the graphs that were running
    verdicts: dict[str, int] = {}
    invalid: list[str] = []
    avoided: int = 0
    seconds: float = 0.0
    work: dict[str, float] = {}  # seconds of all jobs together, by activity
    causes: list[Cause] = []
    tried: dict[str, int] = {}  # for each feature of a graph, how many that had it have run
    rewards: dict[str, float] = {}  # and what they added to the lines reached
    lines: dict[str, str] = {}  # by file: the lines reached, as a bit for each, in hexadecimal
    # For each known pattern: the graphs that had it, and those that failed of it.
    risks: dict[str, tuple[int, int]] = {}

    @property
    def graphs(self) -> int:
        return sum(self.verdicts.values())

    @property
    def lines_reached(self) -> int:
        return sum(int(digits, 16).bit_count() for digits in self.lines.values())

    def draw_number(self) -> int:
        self.drawn += 1
        return self.settings.seed * _GRAPHS_PER_SEED + self.drawn - 1

    def count_work(self, activity: str, seconds: float) -> None:
        self.work[activity] = self.work.get(activity, 0.0) + seconds

    def save(self, folder: Path) -> None:
        replace_file(folder / STATE_FILE, [msgspec.json.encode(self)])


def open_state(folder: Path, settings: Settings) -> State:
    """Return the state to resume from the folder, or a new one if the folder is empty."""
    path = folder / STATE_FILE
    with writing(folder):
        if not path.exists():
            if os.listdir(folder):
                raise UsageError(f"--out {folder} holds other files, which are never overwritten. Choose a new folder.")
            return State(settings=settings)
        try:
            state = msgspec.json.decode(path.read_bytes(), type=State)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ReportError(f"{path} cannot be read: {error}. Restore it, or choose another folder.") from None
    if state.format > _FORMAT:
        raise ReportError(f"{path} was written by a later etsuite. Upgrade etsuite.")
    then, now = state.settings.by_name(), settings.by_name()
    for name, value in then.items():
        if now.get(name, value) != value:
            raise UsageError(f"cannot resume {folder}: {name} was {value} and is {now[name]}. Choose another folder.")
    return state
