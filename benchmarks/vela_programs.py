"""Keeps the TOSA graphs that a run gives to Vela, and compiles them again for other settings of the NPU.

    python benchmarks/vela_programs.py FOLDER FLOW [OPTION...]

The options are those of `etsuite run`, and by default choose the cases of operators/scheduling.py. Lowering a case
takes seconds, and compiling its graph milliseconds. So vela_hunt.py and vela_streams.py start from what this keeps.
"""

import dataclasses
import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy

from etsuite.flow.registry import Registry
from etsuite.flows.arm import ethos_u
from etsuite.flows.arm.reference_model import execute_tosa
from etsuite.flows.arm.runner import ArmRunner, target_of
from etsuite.flows.arm.vela.compiling import compile_graph
from etsuite.steps.delegate_models import in_memory_order

_FLOW, _FOLDER = "ETSUITE_BENCHMARK_FLOW", "ETSUITE_BENCHMARK_FOLDER"
SECONDS = 120  # for one compilation
_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}


class Program(NamedTuple):
    """One delegate of a case, with an input and what the TOSA reference model makes of it."""

    case: str
    npu: str  # that it was lowered for
    graph: bytes
    inputs: list[bytes]
    outputs: list[numpy.ndarray]


class Setting(NamedTuple):
    npu: str
    macs: int
    memory_mode: str
    arena_kb: int  # of SRAM, which Vela aims to stay within

    def __str__(self):
        return f"{self.npu}-{self.macs} {self.memory_mode} {self.arena_kb} KiB"

    @property
    def flags(self):
        values = {
            "accelerator-config": f"ethos-{self.npu}-{self.macs}",
            "config": "Arm/vela.ini",
            "system-config": _SYSTEMS[self.npu],
            "memory-mode": self.memory_mode,
            "arena-cache-size": 1024 * self.arena_kb,
            "output-format": "raw",
        }
        return [f"--{name}={value}" for name, value in values.items()]

    @property
    def fast_scratch_size(self):
        return 1024 * self.arena_kb if self.memory_mode.startswith("Dedicated") else 0


# Every number of MACs and every kind of memory mode, with ample and with tight memory. The flows' defaults are first.
SETTINGS = [
    Setting("u55", 128, "Shared_Sram", 2048),
    Setting("u55", 128, "Shared_Sram", 32),
    Setting("u55", 32, "Sram_Only", 64),
    Setting("u55", 64, "Shared_Sram", 128),
    Setting("u55", 256, "Sram_Only", 16),
    Setting("u65", 256, "Dedicated_Sram_384KB", 384),
    Setting("u65", 512, "Dedicated_Sram_384KB", 32),
    Setting("u85", 128, "Shared_Sram", 2048),
    Setting("u85", 128, "Shared_Sram", 32),
    Setting("u85", 256, "Dedicated_Sram_384KB", 384),
    Setting("u85", 512, "Sram_Only", 64),
    Setting("u85", 1024, "Dedicated_Sram_384KB", 32),
    Setting("u85", 2048, "Shared_Sram", 128),
]


def settings_for(program):
    """A graph that was lowered for a U55 uses no operator that the later NPUs lack."""
    return [setting for setting in SETTINGS if program.npu != "u85" or setting.npu == "u85"]


def programs_in(folder):
    """Return the programs that a folder keeps, by the names of their files."""
    paths = sorted(Path(folder).glob("programs/*.pickle"))
    return {path.stem: Program(*pickle.loads(path.read_bytes())) for path in paths}


def compiled(program, setting):
    """Return Vela's blob, or None if it gives none."""
    made = compile_graph(program.graph, setting.flags, SECONDS)
    return made.blob if made else None


class Keeping(ArmRunner):
    """Runs a case as ever, and writes a file for each of its delegates."""

    def run(self, trial, samples):
        def keep(graph, arguments):
            outputs = execute_tosa(graph, arguments)
            inputs = [in_memory_order(tensor).numpy().tobytes() for tensor in arguments[: -len(outputs)]]
            arrays = [in_memory_order(tensor).numpy() for tensor in outputs]
            fields = trial.case.id, target_of(trial).split("-")[1], graph, inputs, arrays
            path = Path(os.environ[_FOLDER], f"{hashlib.sha256(graph).hexdigest()[:16]}.pickle")
            if not path.exists():
                path.write_bytes(pickle.dumps(fields))
            return outputs

        with mock.patch.object(ethos_u, "execute_tosa", keep):
            return super().run(trial, samples)


def main(folder, flow, *options):
    kept = Path(folder, "programs").absolute()
    kept.mkdir(parents=True, exist_ok=True)
    command = [Path(sys.executable).with_name("etsuite"), "run", f"--flow={Path(__file__).resolve()}:KEEPING", "-q"]
    command += ["--et-no-rerun", "--et-baseline=none", "--tb=line", *(options or ("--et-tier", "full", "-m", "big"))]
    subprocess.run(command, cwd=folder, env=os.environ | {_FLOW: flow, _FOLDER: str(kept)})
    print(f"{kept} holds {len(list(kept.iterdir())):,} programs.")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
elif _FLOW in os.environ:
    KEEPING = dataclasses.replace(Registry().select([os.environ[_FLOW]])[0], name="keeping", runner=Keeping())
