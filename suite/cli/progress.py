"""Shows what a long command is doing."""

import math
import sys
import time

import typer

from etsuite.cli.common import width
from etsuite.pipeline.job import Listener
from etsuite.reports.results.text import clip, printable


class Progress(Listener):
    """One line on stderr that is rewritten. Where that is no terminal, a new line every few seconds."""

    def __init__(self, quiet_seconds: float = 2.0) -> None:
        super().__init__()
        self._quiet_seconds = quiet_seconds
        self._started, self._shown = time.monotonic(), -math.inf
        self._pending = ""
        self._in_place = sys.stderr.isatty()

    def stage_started(self, stage: str) -> None:
        self.show(f"running it: {stage}")

    def show(self, text: str) -> None:
        self._pending = text
        self.tick()

    def tick(self) -> None:
        now = time.monotonic()
        if not self._pending or (not self._in_place and now - self._shown < self._quiet_seconds):
            return
        line = printable(f"{now - self._started:5.0f} s  {self._pending}")
        self._pending, self._shown = "", now
        typer.echo(f"\r\x1b[K{clip(line, width() - 1)}" if self._in_place else line, err=True, nl=not self._in_place)

    def close(self) -> None:
        """Clear the line, so that something else can be printed."""
        if self._in_place:
            typer.echo("\r\x1b[K", err=True, nl=False)
