"""Llamas from transformers, which generate text by the route that transformers documents for ExecuTorch."""

from typing import Any

import torch

from etsuite.cases.case import Case, Subject
from etsuite.cases.keywords import Keywords
from etsuite.models._hub import TOKENIZER, WEIGHTS, download
from etsuite.models._packages import require
from etsuite.models._scores import BETTER, top1_agreement

_VOCABULARY, _CONTEXT = 256, 16
_PROMPT, _GENERATED = 3, 5  # tokens


def _tiny_llama() -> Subject:
    transformers = require("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=2, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return _generating(model, torch.randperm(_VOCABULARY)[:_PROMPT].tolist())


def _smollm2() -> Subject:
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", WEIGHTS + TOKENIZER)
    transformers = require("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return _generating(model, tokenizer.encode("The capital of France is"))


def _generating(model: Any, prompt: list[int]) -> Subject:
    """Return a subject with a KV cache, which takes the prompt token by token, and then goes on from it.

    Each call after the prompt gets the token that the float model chose, so a wrong choice spoils no later call.
    """
    from transformers import GenerationConfig
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model.eval().requires_grad_(False)
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": _CONTEXT}
    )
    module = TorchExportableModuleWithStaticCache(model)

    tokens, samples = list(prompt), []
    for position in range(len(prompt) + _GENERATED):
        call = Keywords(input_ids=torch.tensor([[tokens[position]]]), cache_position=torch.tensor([position]))
        samples.append((call,))
        chosen = int(module(**call)[0, -1].argmax())
        if position == len(tokens) - 1:
            tokens.append(chosen)
    for buffer in module.buffers(recurse=False):
        buffer.zero_()
    # That route is the strict export. After the other one, `to_edge_transform_and_lower` raises.
    return Subject(module, samples, score=top1_agreement, better=BETTER, strict=True)


llama = Case("tiny_llama[generate]", _tiny_llama, tags=frozenset({"model", "state"}), smoke=False)
smollm2 = Case("smollm2_pretrained[generate]", _smollm2, tags=frozenset({"model", "state", "pretrained"}), smoke=False)
