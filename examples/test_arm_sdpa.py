"""A backend's own test, made of a flow's pipeline: pytest examples/test_arm_sdpa.py --flow 'arm_*'"""

import pytest
import torch

from etsuite import checks


class Attention(torch.nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)


@pytest.mark.parametrize("causal", [False, True], ids=["no_mask", "causal"])
def test_sdpa(test_runner, causal):
    inputs = tuple(torch.randn(1, 3, 197, 64) for _ in range(3))
    pipeline = test_runner.pipeline(Attention(causal), inputs)
    pipeline.check("lower", checks.ops_absent("softmax", "bmm"))  # every target takes the heavy operators

    if causal and test_runner.flow.name == "arm_ethos_u55":  # it has no select instruction
        pipeline.check("lower", checks.ops_present("where"))
    else:
        pipeline.check("lower", checks.ops_absent("where"), checks.delegate_count(1))

    if test_runner.flow.quantize:
        pipeline.check("quantize", checks.quantize_nodes_present())
        pipeline.check("compare", checks.min_snr(10 if causal else 20))
    else:
        pipeline.check("compare", checks.min_snr(100), checks.min_cosine(0.999999))
    pipeline.run()
