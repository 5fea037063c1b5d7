"""A classifier of handwritten digits, its labelled data, and what it must achieve on an Ethos-U55."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits

from etsuite import Subject

WEIGHTS = Path(__file__).with_name("weights.pt")
REQUIRE = ["accuracy>=0.95", "vela_sram_bytes<=4096"]


def network():
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 16, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Linear(256, 16),
        torch.nn.ReLU(),
        torch.nn.Linear(16, 10),
    )


def data(part):
    """Return the images and the labels for "train" or for "test". Every ninth image is kept for the test."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    is_for_test = torch.arange(len(labels)) % 9 == 0
    chosen = is_for_test if part == "test" else ~is_for_test
    return images[chosen], labels[chosen]


def trained():
    model = network()
    model.load_state_dict(torch.load(WEIGHTS))
    return model.eval()


def calibration():
    return [(image[None],) for image in data("train")[0][:64]]


def subject_for(module, **fields):
    images, labels = data("test")

    def score(backend, reference):
        answers = torch.stack([outputs[0].argmax() for outputs in backend])
        return {"accuracy": float((answers == labels).double().mean())}

    samples = [(image[None],) for image in images]
    return Subject(module, samples, score=score, better={"accuracy": "higher"}, require=REQUIRE, **fields)


def build():
    """The float model, for the flow to quantize."""
    return subject_for(trained(), calibration=calibration())
