"""Lowering that keeps what Vela was given, and what it estimated, for each partition."""

from __future__ import annotations

import contextlib
import csv
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etsuite.pipeline.trial import Trial

ETHOS_U = "EthosUBackend"
_FOLDER_KEY = "debug_artifact_path"
_KIB = 1024


def lower(trial: Trial) -> None:
    from etsuite.pipeline.stages import lower_with

    assert trial.flow.partitioner is not None
    partitioner = trial.flow.partitioner()
    if partitioner.delegation_spec.backend_id != ETHOS_U:
        lower_with(trial, partitioner)
        return
    _dump_each_partition_apart(partitioner)
    # The folder's name ends up in the program. A relative one keeps the program's bytes the same in every run.
    with contextlib.chdir(trial.workdir):
        lower_with(trial, partitioner)
    trial.result.metrics.update(_estimates(trial.workdir))


def _dump_each_partition_apart(partitioner: Any) -> None:
    """Vela's input and summary have fixed names, so partitions that share a folder overwrite each other's."""
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    partition = partitioner.partition

    def partition_with_folders(program: Any) -> Any:
        result = partition(program)
        # Tags are numbered by a counter that outlives the case, so the folders get numbers of their own.
        for number, tag in enumerate(sorted(result.partition_tags, key=lambda tag: (len(tag), tag))):
            spec, folder = result.partition_tags[tag], Path(f"vela{number}")
            folder.mkdir(exist_ok=True)
            options = [option for option in spec.compile_specs if option.key != _FOLDER_KEY]
            options.append(CompileSpec(_FOLDER_KEY, str(folder).encode()))
            result.partition_tags[tag] = spec._replace(compile_specs=options)
        return result

    partitioner.partition = partition_with_folders


def tosa_graph(trial: Trial, delegate: Any) -> bytes:
    """The TOSA flatbuffer of a delegate: its own bytes, or for Ethos-U the very file that Vela read."""
    if delegate.backend_id != ETHOS_U:
        return bytes(delegate.processed_bytes)
    folder = next(option.value.decode() for option in delegate.compile_specs if option.key == _FOLDER_KEY)
    return (trial.workdir / folder / "out.tosa").read_bytes()


def _estimates(workdir: Path) -> dict[str, float]:
    """Partitions run one after another: their cycles and flash add up, and they share the SRAM."""
    rows = [next(csv.DictReader(path.read_text().splitlines())) for path in workdir.glob("vela*/output/*summary*.csv")]
    if not rows:
        return {}
    # Weights go to flash on a U55 system, and to DRAM on a U85 one.
    storage = ("off_chip_flash_memory_used", "on_chip_flash_memory_used", "dram_memory_used")
    return {
        "vela_cycles": sum(float(row["cycles_total"]) for row in rows),
        "vela_sram_bytes": max(float(row["sram_memory_used"]) for row in rows) * _KIB,
        "vela_flash_bytes": sum(float(row[column]) for row in rows for column in storage) * _KIB,
    }
