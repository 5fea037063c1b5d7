"""What `explain` finds out about a failure."""

import msgspec

from etsuite.reports.record import Culprit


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


class Explanation(msgspec.Struct, kw_only=True):
    culprit: Culprit | None = None
    sentence: str = ""  # why it is the culprit, or why there is none
    node: NodeInfo | None = None
    nodes: list[str] = []  # a few lines of the graph. A line starts with "- " before a pass, and "+ " after it
    suspects: list[Suspect] = []  # other than the culprit, the most likely first
    notes: list[str] = []


def suspect(code: Culprit, reason: str) -> Suspect:
    return Suspect(code.name, code.file, code.line, reason)
