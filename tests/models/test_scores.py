import pytest
import torch

from etsuite.models._scores import embedding_cosine, top1_agreement


def outputs(*rows):
    return [[torch.tensor([row], dtype=torch.float32)] for row in rows]


def test_top1_agreement_counts_images_with_the_same_class():
    backend = outputs([1, 9, 2], [5, 0, 4], [-3, -2, -1], [0, 1, 0])
    reference = outputs([0, 1, 0], [4, 0, 5], [0, 0, 7], [2, 3, 1])
    assert top1_agreement(backend, reference) == {"top1_agreement": 0.75}


def test_embedding_cosine_is_the_mean_over_texts():
    backend = outputs([3, 4], [2, 0], [1, 0], [0, 0])
    reference = outputs([4, 3], [5, 0], [-1, 0], [1, 0])
    assert embedding_cosine(backend, reference) == {"embedding_cosine": pytest.approx((24 / 25 + 1 - 1 + 0) / 4)}
