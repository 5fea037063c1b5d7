"""What a user would write without etsuite: export, lower to XNNPACK, run and compare.

python benchmarks/plain_check.py MODEL [int8]      MODEL is a function of hub_models.py
"""

import sys

import hub_models
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.utils._pytree import tree_leaves


def quantized(subject):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    module = torch.export.export(subject.module, subject.samples[0]).module()
    prepared = prepare_pt2e(module, xnnpack.XNNPACKQuantizer().set_global(config))
    with torch.no_grad():
        for sample in subject.calibration:
            prepared(*sample)
    return convert_pt2e(prepared)


def main(name, precision="float"):
    subject = getattr(hub_models, name)()
    module = quantized(subject) if precision == "int8" else subject.module
    exported = torch.export.export(module, subject.samples[0])
    pte = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
    method = Runtime.get().load_program(pte).load_method("forward")
    for sample in subject.samples:
        with torch.no_grad():
            expected = tree_leaves(subject.module(*sample))[0]
        print("largest error:", float((method.execute(sample)[0] - expected).abs().max()))


if __name__ == "__main__":
    main(*sys.argv[1:])
