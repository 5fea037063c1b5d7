"""Runs Vela by itself on a TOSA file, and reads what it writes."""

import bisect
import csv
import multiprocessing
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from etsuite.flows.arm.emulator.blob import Blob, Port, read_driver_actions

MODEL = "model.tosa"
_DIAGNOSTICS = ("--verbose-register-command-stream", "--enable-debug-db")


@dataclass(frozen=True)
class Compiled:
    model: bytes  # the TOSA file
    blob: Blob
    listing: str  # all that Vela printed, with its own reading of the command stream
    sources: list[tuple[int, int]]  # the position of each operation's last command, and that of its TOSA operator

    def source_of(self, position: int) -> int | None:
        """Return the position in the TOSA file of the operator that Vela made this command for, if it has said so."""
        at = bisect.bisect_left(self.sources, (position, -1))
        return self.sources[at][1] if at < len(self.sources) and self.sources[at][1] >= 0 else None


def command_line(flags: Sequence[str], model: str = MODEL) -> str:
    """Return the shell command that does what `compile_graph` does."""
    return shlex.join(["vela", model, *flags, *_DIAGNOSTICS])


def compile_graph(graph: bytes, flags: Sequence[str], seconds: float) -> Compiled | None:
    """Return None if Vela refuses the graph, crashes, or takes longer than that. It runs in a process of its own."""
    from ethosu.vela import vela

    def run() -> None:
        os.chdir(folder)
        with open("listing.txt", "wb") as listing:
            os.dup2(listing.fileno(), 1)
            os.dup2(listing.fileno(), 2)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        sys.exit(vela.main([MODEL, *flags, *_DIAGNOSTICS]))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, MODEL).write_bytes(graph)
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        output = Path(folder, "output")
        if process.exitcode or not (output / "model_vela.npz").exists():
            return None
        listing = Path(folder, "listing.txt").read_text(errors="replace")
        return Compiled(graph, read_output(output / "model_vela.npz"), listing, _sources(output / "model_debug.xml"))


def read_output(path: Path) -> Blob:
    """Read Vela's raw output, which ExecuTorch packs into a delegate's blob."""
    with np.load(path) as blocks:
        target, stream = read_driver_actions(blocks["cmd_data"].tobytes())
        inputs, outputs = (_ports(blocks, side) for side in ("input", "output"))
        return Blob(target, stream, blocks["weight_data"].tobytes(), int(blocks["scratch_shape"][0]), inputs, outputs)


def _ports(blocks: np.lib.npyio.NpzFile, side: str) -> list[Port]:
    columns = (blocks[f"{side}_{field}"].tolist() for field in ("shape", "elem_size", "offset", "region"))
    return [Port(tuple(shape), *numbers) for shape, *numbers in zip(*columns, strict=True)]


def _sources(database: Path) -> list[tuple[int, int]]:
    """Vela's debug database leads from a command to an optimised operation, and from that to a TOSA operator."""
    tables = {}
    for table in ElementTree.parse(database).getroot():
        tables[table.get("name")] = list(csv.DictReader((table.text or "").strip().splitlines()))
    in_file = {row["id"]: int(row["ext_key"]) for row in tables["source"]}
    optimised = {row["id"]: in_file.get(row["source_id"], -1) for row in tables["optimised"]}
    return sorted((int(row["offset"]), optimised.get(row["optimised_id"], -1)) for row in tables["queue"])
