"""Task figures: how far a backend's answers are from the float model's, in the terms of the task."""

import torch

from etsuite.reports.results.record import Direction

Outputs = list[list[torch.Tensor]]
BETTER: dict[str, Direction] = {"top1_agreement": "higher", "embedding_cosine": "higher"}


def top1_agreement(backend: Outputs, reference: Outputs) -> dict[str, float]:
    """The share of images, or of positions in a text, for which both give the same class."""
    same = _rows(backend).argmax(dim=-1) == _rows(reference).argmax(dim=-1)
    return {"top1_agreement": same.double().mean().item()}


def embedding_cosine(backend: Outputs, reference: Outputs) -> dict[str, float]:
    """The mean, over texts, of the cosine between the two embeddings."""
    return {"embedding_cosine": torch.cosine_similarity(_rows(backend), _rows(reference), dim=1).mean().item()}


def _rows(outputs: Outputs) -> torch.Tensor:
    return torch.cat([sample[0] for sample in outputs]).double()
