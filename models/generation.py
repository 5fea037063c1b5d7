"""A small Llama from transformers, which generates text by the route that transformers documents for ExecuTorch."""

import torch

from etsuite.cases.case import Case, Subject
from etsuite.cases.keywords import Keywords
from etsuite.models._packages import require
from etsuite.models._scores import BETTER, top1_agreement

_VOCABULARY, _CONTEXT = 256, 16
_PROMPT, _GENERATED = 3, 5  # tokens


def _build() -> Subject:
    """Each call after the prompt gets the token that the float model chose, so a wrong choice spoils no later call."""
    transformers = require("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=2, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": _CONTEXT}
    )
    module = TorchExportableModuleWithStaticCache(model)

    tokens, samples = torch.randperm(_VOCABULARY)[:_PROMPT].tolist(), []
    for position in range(_PROMPT + _GENERATED):
        call = Keywords(input_ids=torch.tensor([[tokens[position]]]), cache_position=torch.tensor([position]))
        samples.append((call,))
        chosen = int(module(**call)[0, -1].argmax())
        tokens += [chosen] if position == len(tokens) - 1 else []
    for buffer in module.buffers(recurse=False):
        buffer.zero_()
    # That route is the strict export. After the other one, `to_edge_transform_and_lower` raises.
    return Subject(module, samples, score=top1_agreement, better=BETTER, strict=True)


llama = Case("tiny_llama[generate]", _build, tags=frozenset({"model", "state"}), smoke=False)
