"""What a watched run is asked to do, and the names of the attachments in which it answers."""

from dataclasses import dataclass

from etsuite.reports.record import STAGES, Culprit

EVIDENCE, CUT_POINTS, PLACE = "explain.evidence", "explain.cut_points", "explain.place"
PROGRESS, FILE = "explain.progress", "explain.file"


@dataclass
class Request:
    last_stage: str = STAGES[-1]
    failing_stage: str = ""  # the last stage, if the plain run ended inside it
    walk: bool = False  # evaluate the graphs
    output: int | None = None  # the position of the wrong output
    follow: bool = False  # send word of each pass and node, to trace a crash
    dump: bool = False
    skip: Culprit | None = None  # a pass to leave out
    cut: str = ""  # the node of the edge graph at which the program is to end
