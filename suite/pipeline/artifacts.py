"""Saves a program with its inputs and expected outputs, to be run somewhere else."""

import hashlib
import re
from pathlib import Path

import torch

from etsuite.flow.trial import NotMadeYet, Trial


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
    torch.save([list(sample) for sample in reference.samples], folder / "inputs.pt")
    torch.save(reference.native, folder / "expected.pt")
    if trial.quantized_reference:
        torch.save([run.values for run in trial.quantized_reference.runs], folder / "expected_quantized.pt")
    if trial.outputs is not None:
        torch.save(trial.outputs, folder / "actual.pt")
