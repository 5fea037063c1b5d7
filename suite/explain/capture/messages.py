"""What a watched worker is asked to do, and what it sends back. None of it needs torch."""

from dataclasses import dataclass, field
from typing import Literal

from etsuite.explain.explanation import Explanation, NodeInfo
from etsuite.operator_facts import short_op
from etsuite.reports.results.record import STAGES, Culprit

# `broken`: an ordinary operator raises in eager. `unknown`: the graph holds something that cannot be evaluated.
Status = Literal["right", "wrong", "broken", "unknown"]


def operator_key(name: str) -> str:
    """Return the name that an operator keeps while passes choose among its variants."""
    return short_op(name).removesuffix("_copy").removesuffix("_with_indices")


@dataclass(frozen=True)
class Rival:
    """Other code that could explain what shows in a pass or a visitor. While there is any, those are not confirmed."""

    code: Culprit
    reason: str
    is_likely: bool = False  # it has evidence of its own against it
    node: NodeInfo | None = None


@dataclass(frozen=True)
class Place:
    """The code that was running, and the node that it was working on."""

    code: Culprit
    node: NodeInfo | None = None
    helper: Culprit | None = None  # the function in another file that raised
    refused: bool = False  # the error came from a `raise` or an `assert`, and not by accident


@dataclass
class Change:
    """A step after the last graph that is right."""

    code: Culprit  # narrowed down to a line or a helper, where that is known
    step: Culprit  # the pass itself
    stage: str
    is_pass: bool
    status: Status
    problem: str  # what is wrong with the graph, or why it cannot be evaluated
    same_answer: bool  # as the wrong one that is being explained
    moves_answer: bool  # its answer differs from that of the graph before
    misshapen: bool = False  # its outputs have the wrong number, shape or type
    # What eager may be misreading, since the flow's dialect does not cover it: keys of metadata, and operators.
    unexplained: list[str] = field(default_factory=list)
    brought_in: list[str] = field(default_factory=list)  # those of them that this step added
    node: NodeInfo | None = None
    nodes: list[str] = field(default_factory=list)
    in_delegate: bool = False
    operators: list[str] = field(default_factory=list)  # those that it changed, or that went wrong
    rivals: list[Rival] = field(default_factory=list)  # its helpers, and the kernels of its unexplained operators
    frozen_buffer: str = ""  # one that `code` gave to a delegate, though another method writes it


@dataclass
class Visit:
    """A node of a delegate's last graph, and the code that serialized it."""

    node: NodeInfo
    code: Culprit
    signature: str
    line: str  # the node as text
    passes: list[Culprit]  # that made or changed the node, the latest first
    inserted: bool  # the graph that the backend was handed has no node of this operator
    helpers: list[Culprit]  # that the code called for it. Those that the fewest other nodes needed come first


@dataclass
class Ignored:
    """The backend's answer is what the graph gives without these arguments of a node."""

    visit: Visit
    arguments: dict[str, str]
    same_bytes: bool  # the backend writes the same bytes without them
    mentioned: bool  # the visitor or one of its helpers has their names in its code


@dataclass(frozen=True)
class CutPoint:
    """A node of the edge graph at which the program can be made to end."""

    method: str
    name: str  # of the node in that method's graph
    node: NodeInfo
    line: str
    inputs: tuple[str, ...]  # the nearest cut points that it is computed from


@dataclass(frozen=True)
class CutPoints:
    points: dict[str, CutPoint]  # by name, in the graph's order
    outputs: list[tuple[str, ...]]  # for each of the program's outputs, the nearest points


@dataclass
class Evidence:
    changes: list[Change] = field(default_factory=list)  # empty if the last graph is right
    explained_by_rounding: bool = False  # the last right graph is already most of the way to the wrong answer
    graphs: int = 0
    has_dialect: bool = False
    error: Place | None = None
    error_in_pass: bool = False  # or in a backend's `preprocess`
    last_pass: Culprit | None = None  # that changed the graph
    own_passes: list[Culprit] = field(default_factory=list)  # the flow's, outside delegates, the latest first
    visits: list[Visit] = field(default_factory=list)
    partitioner: Culprit | None = None
    rules: dict[str, Culprit] = field(default_factory=dict)  # that accepted operators, by their `operator_key`
    oddities: list[Rival] = field(default_factory=list)  # conventions that the quantizer breaks
    misfits: list[Rival] = field(default_factory=list)  # ranges that it fixes, and that do not fit
    found: Explanation | None = None  # by reading back what was made of the last graphs
    program_is_faithful: bool = False  # the .pte was read back, and holds what the last graph has
    ignored: Ignored | None = None
    first_wrong: Visit | None = None  # where the backend's own values first leave the graph's
    on_cpu: list[tuple[str, str]] = field(default_factory=list)  # the name and operator of each node outside delegates
    notes: list[str] = field(default_factory=list)


EVIDENCE, CUT_POINTS, PLACE = "explain.evidence", "explain.cut_points", "explain.place"
PROGRESS, FILE = "explain.progress", "explain.file"


@dataclass
class Request:
    last_stage: str = STAGES[-1]
    failing_stage: str = ""  # the last stage, if the plain run ended inside it
    walk: bool = False  # evaluate the graphs
    look_inside: bool = False  # let the dialect look into the delegates, whatever the graphs are
    output: int | None = None  # the position of the wrong output
    follow: bool = False  # send word of each pass and node, to trace a crash
    dump: bool = False
    skip: Culprit | None = None  # a pass to leave out
    cut: CutPoint | None = None  # where the program is to end
