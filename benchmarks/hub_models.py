"""Pretrained models as a user would give them to `etsuite check`."""

import torch

from etsuite import Subject
from etsuite.models import pretrained
from etsuite.models._built_in_data import photographs, sentences
from etsuite.models._own_data import CALIBRATION, EVALUATION, read_image


def resnet18():
    return pretrained.resnet18.build()


def whisper():
    return pretrained.whisper.build()


class _Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


def _language_model(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name).encode(" ".join(sentences(EVALUATION)))
    return Subject(_Logits(model), [(torch.tensor([tokens[:32]]),)])


def distilgpt2():
    return _language_model("distilbert/distilgpt2")


def smollm2():
    return _language_model("HuggingFaceTB/SmolLM2-135M-Instruct")


def dinov2():
    from transformers import AutoImageProcessor, AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    process = AutoImageProcessor.from_pretrained("facebook/dinov2-small")

    def inputs(purpose):
        return [(process(read_image(file), return_tensors="pt")["pixel_values"],) for file in photographs(purpose)]

    return Subject(model, inputs(EVALUATION)[:1], calibration=inputs(CALIBRATION))
