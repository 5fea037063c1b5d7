"""What `explain` finds out about a failure."""

import contextlib
import textwrap
from pathlib import Path
from typing import Any

import msgspec

from etsuite.reports.results.record import FAILING, OUT_OF_BOUNDS, Culprit, Result
from etsuite.reports.results.text import count, first_line, full_place, printable, verdict_at


class NodeInfo(msgspec.Struct, frozen=True):
    """A node of a graph, and the user's code that it came from."""

    name: str
    op: str
    module: str = ""
    file: str = ""  # empty if the node does not record its source
    line: int = 0
    code: str = ""


class Suspect(msgspec.Struct, frozen=True):
    name: str
    file: str
    line: int
    reason: str


class Setting(msgspec.Struct, frozen=True):
    """One thing that an operator asks for, beside what the compiled operation does."""

    name: str
    asked: str  # empty if the operator has no say in it
    got: str
    differs: bool
    registers: dict[str, int]  # the raw values that `got` was decoded from


class Miscompilation(msgspec.Struct, frozen=True, kw_only=True):
    """Where a backend's compiler goes wrong, in the smallest graph that shows it."""

    compiler: str  # with its version
    command: str  # that compiles that graph
    problem: str
    operator: str  # of the compiler's input
    result: str  # the name of that operator's result, which is that of its node in the delegate's last graph
    attributes: dict[str, Any]
    operation: str  # of the compiler's output. It is empty if the fault lies in no one operation
    registers: dict[str, int]  # as they are when that operation starts
    settings: list[Setting]
    in_whole_program: list[str]  # the operations that the operator became in the delegate itself
    is_smallest: bool


class Explanation(msgspec.Struct, kw_only=True):
    culprit: Culprit | None = None
    shows_in: Culprit | None = None  # the pass or visitor in which the failure shows, if the culprit is other code
    sentence: str = ""  # why it is the culprit, or why there is none
    node: NodeInfo | None = None
    nodes: list[str] = []  # a few lines of the graph. A line starts with "- " before a pass, and "+ " after it
    suspects: list[Suspect] = []  # other than the culprit, the most likely first
    notes: list[str] = []
    miscompiled: Miscompilation | None = None
    files: dict[str, bytes] = {}  # a report for the maintainers of that compiler

    @property
    def blamed(self) -> list[str]:
        """The names by which the catalogue may know the fault."""
        return [code.name for code in (self.culprit, self.shows_in) if code]


def suspect(code: Culprit, reason: str) -> Suspect:
    return Suspect(code.name, code.file, code.line, reason)


SHOWN_SUSPECTS = 5
_NODE_START, _NODE_END = 240, 100


def heading(result: Result) -> str:
    """Return the verdict, and the layer if one is known. Both come before any search, so they are printed first."""
    failed = result.verdict in FAILING and result.verdict not in ("quant_loss", "unmet")
    outcome = verdict_at(result.verdict, result.stage if failed else "")
    if result.verdict in OUT_OF_BOUNDS:
        outcome = "wrong numbers"
    lines = [f"{outcome}: {result.case} on {result.flow}"]
    if result.layer:
        lines.append(f"The first wrong layer is {result.layer}.")
    return "\n".join(map(printable, lines))


def render(result: Result, explanation: Explanation, width: int = 120) -> str:
    """Return what follows the heading: the answer, and then the failure that it explains."""
    wrong_numbers = result.verdict in OUT_OF_BOUNDS
    lines = []
    if explanation.culprit:
        lines.append(place(explanation.culprit))
    lines += _wrap(explanation.sentence, width)
    for line in explanation.nodes:
        lines += _wrap(_shortened(line), width, "  ", "        ")
    if explanation.node:
        lines += _node(explanation.node)
    if explanation.miscompiled and explanation.miscompiled.settings:
        lines += ["", *comparison_lines(explanation.miscompiled)]
    if result.message:
        label = f"The verdict is {verdict_at(result.verdict, result.stage)}" if wrong_numbers else "The message"
        lines += ["", *_wrap(f"{label}: {first_line(result.message)}", width)]
    if suspects := explanation.suspects:
        lines += ["", "Other suspects:" if explanation.culprit else "Suspects:"]
        for other in suspects[:SHOWN_SUSPECTS]:
            lines += [f"  {place(other)}", *_wrap(other.reason, width, "    ", "    ")]
        if len(suspects) > SHOWN_SUSPECTS:
            lines.append(f"  --json lists {count(len(suspects) - SHOWN_SUSPECTS, 'more suspect')}.")
    for note in explanation.notes:
        lines += ["", *_wrap(note, width)]
    return "\n".join(map(printable, lines))


def comparison_lines(found: Miscompilation) -> list[str]:
    """Return a table of the operator and the operation, and then the registers of the rows that differ."""
    rows = [(" ", "", found.operator, found.operation)]
    rows += [("*" if row.differs else " ", row.name, row.asked, row.got) for row in found.settings]
    names, asked = (max(len(row[column]) for row in rows) for column in (1, 2))
    lines = [f"{mark} {name:{names}}  {wanted:{asked}}  {got}" for mark, name, wanted, got in rows]
    differing = [f"{name}={value}" for row in found.settings if row.differs for name, value in row.registers.items()]
    if differing:
        lines.append(f"* differs from the operator: {', '.join(differing)}")
    return lines


def place(code: Culprit | Suspect) -> str:
    return full_place(code.name, code.file, code.line)


def _shortened(line: str) -> str:
    """The end is kept, since that is where a node's output is described. --json has the whole line."""
    return line if len(line) <= _NODE_START + _NODE_END else f"{line[:_NODE_START]} ... {line[-_NODE_END:]}"


def _wrap(text: str, width: int, first: str = "", later: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(max(width, 40), first, later, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def _node(node: NodeInfo) -> list[str]:
    head = f"The node is {node.op}" + (f" in the module {node.module}" if node.module else "")
    if not node.file:
        return [f"{head}."]
    file = Path(node.file)
    with contextlib.suppress(ValueError):
        file = file.relative_to(Path.cwd())
    return [f"{head}, from {file}:{node.line}", *([f"  {node.code}"] if node.code else [])]
