"""What a watch knows. It is handed from process to process in a file, so that it outlives a restart."""

import os
from pathlib import Path

import msgspec

from etsuite.reports.results.record import Key
from etsuite.reports.store.files import replace_file

_VARIABLE = "ETSUITE_WATCH_STATE"


class Progress(msgspec.Struct):
    folder: str  # holds a run for each save
    recorded: str | None  # the run that each save is compared with
    runs: int = 0
    failed: set[Key] = set()  # until they have run without failing


class Watch(msgspec.Struct, kw_only=True):
    progress: Progress
    started: int  # in nanoseconds, before the flows were loaded
    command: list[str]  # starts it all anew
    replaced_env: dict[str, str | None]  # the values that the command was started with
    arguments: list[str]  # for pytest
    packages: list[str]
    flow_files: list[str]  # the packages and the environment came from these
    flow_env: dict[str, str]
    stock: bool
    quantized: bool


def save(watch: Watch) -> dict[str, str]:
    """Returns what to add to the environment of the process that is to `take` it."""
    path = Path(watch.progress.folder, "state.json").absolute()
    replace_file(path, [msgspec.json.encode(watch)])
    return {_VARIABLE: str(path)}


def take() -> Watch | None:
    if not (name := os.environ.pop(_VARIABLE, None)):
        return None
    watch = msgspec.json.decode(Path(name).read_bytes(), type=Watch)
    os.unlink(name)
    return watch
