"""Builds the .pte that ships, with ExecuTorch alone: python ship.py digits.pte"""

import sys
from pathlib import Path

import digits
import torch


def compile_spec():
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    return EthosUCompileSpec("ethos-u55-128", system_config="Ethos_U55_High_End_Embedded", memory_mode="Shared_Sram")


def quantized():
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = EthosUQuantizer(compile_spec())
    quantizer.set_global(get_symmetric_quantization_config())
    samples = digits.calibration()
    prepared = prepare_pt2e(torch.export.export(digits.trained(), samples[0]).module(check_guards=False), quantizer)
    for sample in samples:
        prepared(*sample)
    return convert_pt2e(prepared)


def reference():
    """What `etsuite check` judges the file against: the graph that it was made from, and the float model."""
    return digits.subject_for(quantized(), float_model=digits.trained())


def main(path):
    import executorch.kernels.quantized  # noqa: F401  the CPU quantizes the input, and dequantizes the output
    from executorch.backends.arm.ethosu import EthosUPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(
        torch.export.export(quantized(), digits.calibration()[0]),
        partitioner=[EthosUPartitioner(compile_spec())],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    Path(path).write_bytes(edge.to_executorch().buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
