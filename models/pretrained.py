"""Trained models from the Hugging Face hub, calibrated and scored on photographs, text and sounds."""

import torch
from torch import nn

from etsuite.cases.case import Case, Inputs, Subject
from etsuite.models._built_in_data import SAMPLE_RATE, photographs, sentences, voices
from etsuite.models._hub import TOKENIZER, WEIGHTS, download
from etsuite.models._own_data import CALIBRATION, EVALUATION, own_images, own_texts, read_image
from etsuite.models._packages import require
from etsuite.models._scores import BETTER, embedding_cosine, top1_agreement

_TOKENS = 32
_TAGS = frozenset({"model", "pretrained"})


def _resnet18() -> Subject:
    folder = download("timm/resnet18.a1_in1k", WEIGHTS)
    timm = require("timm")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def inputs(purpose: str) -> list[Inputs]:
        return [(preprocess(read_image(file))[None],) for file in own_images(purpose) or photographs(purpose)]

    return Subject(model, inputs(EVALUATION), calibration=inputs(CALIBRATION), score=top1_agreement, better=BETTER)


class SentenceEmbedder(nn.Module):
    """The mean of the tokens' states, at unit length, as the model was trained to be used."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        weights = mask[..., None].to(states.dtype)
        return nn.functional.normalize((states * weights).sum(dim=1) / weights.sum(dim=1), dim=1)


def _minilm() -> Subject:
    folder = download("sentence-transformers/all-MiniLM-L6-v2", WEIGHTS + TOKENIZER)
    transformers = require("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = SentenceEmbedder(transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False)).eval()

    def inputs(purpose: str) -> list[Inputs]:
        encodings = (
            tokenizer(text, padding="max_length", truncation=True, max_length=_TOKENS, return_tensors="pt")
            for text in own_texts(purpose) or sentences(purpose)
        )
        return [(encoding["input_ids"], encoding["attention_mask"]) for encoding in encodings]

    return Subject(model, inputs(EVALUATION), calibration=inputs(CALIBRATION), score=embedding_cosine, better=BETTER)


def _whisper_encoder() -> Subject:
    folder = download("openai/whisper-tiny", [*WEIGHTS, "preprocessor_config.json"])
    transformers = require("transformers")
    extract = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    encoder = transformers.WhisperModel.from_pretrained(folder).encoder.eval()

    def inputs(purpose: str) -> list[Inputs]:
        features = (extract(clip.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt") for clip in voices(purpose))
        return [(feature["input_features"],) for feature in features]

    return Subject(encoder, inputs(EVALUATION), calibration=inputs(CALIBRATION))


resnet18 = Case("resnet18_pretrained[static]", _resnet18, tags=_TAGS, smoke=False)
minilm = Case("minilm_pretrained[static]", _minilm, tags=_TAGS, smoke=False)
whisper = Case("whisper_encoder_pretrained[static]", _whisper_encoder, tags=_TAGS, smoke=False)
