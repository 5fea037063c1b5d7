import os
import subprocess
import sys

import pytest
import torch

from etsuite.cases.case import Unavailable
from etsuite.models import pretrained
from etsuite.models._built_in_data import photographs, sentences
from etsuite.models._own_data import CALIBRATION, EVALUATION

pytest.importorskip("huggingface_hub")
pytest.importorskip("skimage")

OFFLINE = """
from etsuite.cases.case import Unavailable
from etsuite.models.pretrained import minilm, resnet18

for case in (resnet18, minilm):
    try:
        case.build()
    except Unavailable as reason:
        print(reason)
"""


@pytest.fixture(autouse=True)
def built_in_data(monkeypatch):
    monkeypatch.delenv(CALIBRATION, raising=False)
    monkeypatch.delenv(EVALUATION, raising=False)


def build(case):
    try:
        return case.build()
    except Unavailable as reason:
        pytest.skip(str(reason))


def test_with_no_network_and_no_cache_they_say_so(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", OFFLINE], env=env, capture_output=True, text=True, timeout=60)
    assert [line.split(":")[0] for line in run.stdout.splitlines()] == [
        "timm/resnet18.a1_in1k is not cached and huggingface.co is out of reach",
        "sentence-transformers/all-MiniLM-L6-v2 is not cached and huggingface.co is out of reach",
    ], run.stderr


@pytest.mark.parametrize(("source", "count"), [(photographs, 6), (sentences, 8)])
def test_calibration_and_evaluation_share_nothing(source, count):
    calibration, evaluation = set(source(CALIBRATION)), set(source(EVALUATION))
    assert len(calibration) == len(evaluation) == count
    assert not calibration & evaluation


@torch.no_grad()
def test_resnet_knows_a_cat_and_an_espresso_and_calibrates_on_own_images(tmp_path, monkeypatch):
    pytest.importorskip("PIL.Image").new("RGB", (30, 50), "white").save(tmp_path / "white.PNG")
    monkeypatch.setenv(CALIBRATION, str(tmp_path))
    subject = build(pretrained.resnet18)

    cat, _, coffee = (subject.module(*sample).argmax().item() for sample in subject.samples[:3])
    assert cat in range(281, 286)  # ImageNet's domestic cats
    assert coffee == 967

    ((white,),) = subject.calibration
    torch.testing.assert_close(white[0, 0], torch.full((224, 224), (1 - 0.485) / 0.229))


@torch.no_grad()
def test_minilm_embeds_own_text_by_meaning(tmp_path, monkeypatch):
    (tmp_path / "texts.txt").write_text("A man is eating food.\nSomeone has a meal.\n" + "Interest rates rose. " * 50)
    monkeypatch.setenv(EVALUATION, str(tmp_path))
    subject = build(pretrained.minilm)

    assert [tokens.shape for tokens, _ in subject.samples] == [(1, 32)] * 3
    eating, meal, rates = (subject.module(*sample)[0] for sample in subject.samples)
    assert eating.norm().item() == pytest.approx(1)
    assert eating @ meal > eating @ rates + 0.3
