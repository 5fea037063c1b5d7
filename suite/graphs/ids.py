"""The ids of generated graphs: `graph[v1-1234]`, or with options, `graph[v1-1234-dynamic-float16]`."""

import re
from dataclasses import dataclass
from typing import Self

from etsuite.flow.registry import UsageError

PREFIX = "graph["
VERSION = 1  # A change to what an id gives needs a new version. The graphs of earlier ones stay as they are.
OPTIONS = ("dynamic", "channels_last", "float16", "large")
MOST_GRAPHS = 10_000  # in one range
_ID = re.compile(r"graph\[v([1-9]\d{0,3})-(\d{1,24})(?:\.\.(\d{1,24}))?((?:-\w+)*)\]", re.ASCII)


@dataclass(frozen=True)
class GraphId:
    number: int
    options: tuple[str, ...] = ()  # in the order of OPTIONS
    version: int = VERSION

    def __str__(self) -> str:
        return f"graph[{'-'.join((f'v{self.version}', str(self.number), *self.options))}]"

    @classmethod
    def parse(cls, text: str) -> list[Self]:
        """One id, or a range with both ends, such as `graph[v1-0..99]`."""
        if not (found := _ID.fullmatch(text.lower())):
            raise UsageError(f"{text} is no id of a generated graph. They look like {cls(1234)} or graph[v1-0..99].")
        version, first, last, options = int(found[1]), int(found[2]), int(found[3] or found[2]), found[4].split("-")[1:]
        if version > VERSION:
            raise UsageError(f"{text} comes from a later etsuite: this one makes graphs up to v{VERSION}. Upgrade it.")
        if unknown := [option for option in options if option not in OPTIONS]:
            raise UsageError(f"{text}: a graph has no option {unknown[0]}. Choose from {', '.join(OPTIONS)}.")
        if not 0 <= last - first < MOST_GRAPHS:
            raise UsageError(f"{text}: a range goes upwards, and holds at most {MOST_GRAPHS:,} graphs.")
        chosen = tuple(option for option in OPTIONS if option in options)
        return [cls(number, chosen, version) for number in range(first, last + 1)]


def is_graph_id(text: str) -> bool:
    return text.lower().startswith(PREFIX)
