"""Saves a program with its inputs and expected outputs, to be run somewhere else."""

import hashlib
import re
import shutil
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from etsuite.flow.definition import Trial
from etsuite.flow.progress import NotMadeYet
from etsuite.steps.running import DATA_FILE


def folder_name(name: str) -> str:
    """A file name for any case or flow. The digest keeps names that differ only in punctuation apart."""
    plain = re.sub(r"[^\w=+-]+", "_", name, flags=re.ASCII).strip("_")[:100]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def save(trial: Trial, root: Path) -> None:
    try:
        reference = trial.reference
    except NotMadeYet:
        return
    folder = root / folder_name(trial.flow.name) / folder_name(trial.case.id)
    folder.mkdir(parents=True, exist_ok=True)
    if trial.pte is not None:
        (folder / "program.pte").write_bytes(trial.pte)
    if (trial.workdir / DATA_FILE).exists():
        shutil.copyfile(trial.workdir / DATA_FILE, folder / DATA_FILE)
    torch.save([list(sample) for sample in reference.samples], folder / "inputs.pt")
    torch.save(reference.native, folder / "expected.pt")
    quantized = trial.quantized_reference and [run.values for run in trial.quantized_reference.runs]
    for name, rows in (("expected_quantized.pt", quantized), ("actual.pt", trial.outputs)):
        # A faulty pass can leave a tracing tensor in a graph. What is computed from it has no values to save.
        if rows is not None and not pytree.tree_any(is_fake, rows):
            torch.save(rows, folder / name)
