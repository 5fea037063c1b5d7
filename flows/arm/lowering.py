"""Lowering that keeps what Vela was given, and what it estimated, for each partition."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etsuite.flow.definition import Trial
from etsuite.flow.progress import Stop
from etsuite.steps.delegate_models import compile_specs_of
from etsuite.steps.lowering import lower_program

ETHOS_U = "EthosUBackend"
_FOLDER_KEY = "debug_artifact_path"
_KIB = 1024


def lower_for_arm(program: Any, partitioner: Any, passes: Any, compile_config: Any, workdir: Path) -> Any:
    """The lower step. For Ethos-U it leaves Vela's files in `workdir`."""
    with keeping_vela_files(partitioner, workdir):
        return lower_program(program, partitioner, passes, compile_config)


@contextlib.contextmanager
def keeping_vela_files(partitioner: Any, workdir: Path) -> Iterator[None]:
    if getattr(getattr(partitioner, "delegation_spec", None), "backend_id", "") != ETHOS_U:
        yield
        return
    _dump_each_partition_apart(partitioner)
    try:
        # The folder's name ends up in the program. A relative one keeps the program's bytes the same in every run.
        with contextlib.chdir(workdir):
            yield
    finally:
        _require_room(workdir, getattr(partitioner, "max_scratch_size", None))


def _require_room(workdir: Path, room: int | None) -> None:
    """Vela only warns of a model that does not fit. That is no fault of the backend, and no pass either."""
    needed = max((_sizes(folder)[0] for folder in _compiled(workdir)), default=0)
    if room and needed > room:
        message = f"the model needs {needed:,} bytes for its activations, and the board's runner has {room:,}"
        raise Stop("error", message, at_fault="case")


def _dump_each_partition_apart(partitioner: Any) -> None:
    """Vela's input and summary have fixed names, so partitions that share a folder overwrite each other's."""
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    partition, numbers = partitioner.partition, itertools.count()

    def partition_with_folders(program: Any) -> Any:
        result = partition(program)
        # Tags are numbered by a counter that outlives the case, so the folders get numbers of their own.
        for tag in sorted(result.partition_tags, key=lambda tag: (len(tag), tag)):
            spec, folder = result.partition_tags[tag], Path(f"vela{next(numbers)}")
            folder.mkdir(exist_ok=True)
            options = [option for option in spec.compile_specs if option.key != _FOLDER_KEY]
            options.append(CompileSpec(_FOLDER_KEY, str(folder).encode()))
            result.partition_tags[tag] = spec._replace(compile_specs=options)
        return result

    partitioner.partition = partition_with_folders


def tosa_graph(trial: Trial, delegate: Any) -> bytes:
    """Return the TOSA flatbuffer of a LoweredBackendModule: its own bytes, or for Ethos-U the file that Vela read."""
    if delegate.backend_id != ETHOS_U:
        return bytes(delegate.processed_bytes)
    return vela_input(trial.workdir, compile_specs_of(delegate))


def vela_input(workdir: Path, compile_specs: Mapping[str, bytes]) -> bytes:
    """Return the very TOSA file that Vela read for the delegate with these specs."""
    return (workdir / compile_specs[_FOLDER_KEY].decode() / "out.tosa").read_bytes()


def _compiled(workdir: Path) -> list[Path]:
    return sorted(path.parent for path in workdir.glob("vela*/output/out_vela.npz"))


def _sizes(folder: Path) -> tuple[int, int]:
    """The bytes of a partition's activations and of its weights."""
    import numpy

    with numpy.load(folder / "out_vela.npz") as blocks:
        return int(blocks["scratch_shape"][0]), blocks["weight_data"].nbytes


def vela_estimates(workdir: Path) -> dict[str, float]:
    """Return the cycles and the memory that Vela estimates for the whole program.

    Partitions run one after another: their cycles and weights add up, and they share the room for activations.
    """
    folders = _compiled(workdir)
    summaries = [path for folder in folders for path in folder.glob("*summary*.csv")]
    rows = [next(csv.DictReader(path.read_text().splitlines())) for path in summaries]
    if not rows:
        return {}
    activations, weights = zip(*map(_sizes, folders), strict=True)
    # Vela's summary calls the SRAM that holds the weights "on-chip flash", and counts DRAM whatever is in it.
    weights_in_sram = sum(weights) if rows[0]["memory_mode"] == "Sram_Only" else 0
    in_dram = {"vela_dram_bytes": max(activations)} if rows[0]["feature_map_storage_area"] == "DRAM" else {}
    return {
        "vela_cycles": sum(float(row["cycles_total"]) for row in rows),
        "vela_sram_bytes": max(float(row["sram_memory_used"]) for row in rows) * _KIB + weights_in_sram,
        "vela_flash_bytes": sum(weights) - weights_in_sram,
        **in_dram,
    }
