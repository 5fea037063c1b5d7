"""The far side of a `CommandRunner`: runs a program on input files, and writes output files.

python run_pte.py PROGRAM OUTPUT_PREFIX [WEIGHTS.ptd]
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from executorch.runtime import Runtime

import executorch.kernels.quantized  # noqa: F401  # isort: skip


def read_input(folder: Path, described: dict[str, Any]) -> Any:
    if "value" in described:
        return described["value"]
    shape, order, dtype = described["shape"], described["dim_order"], getattr(torch, described["dtype"])
    tensor = torch.empty_permuted(shape, order, dtype=dtype)
    if data := (folder / described["file"]).read_bytes():
        tensor.permute(order).view(-1).copy_(torch.frombuffer(bytearray(data), dtype=dtype))
    return tensor


def main(path: Path, prefix: str, data: str | None = None) -> None:
    inputs = [read_input(path.parent, described) for described in json.loads((path.parent / "inputs.json").read_text())]
    program = Runtime.get().load_program(path, data_path=data) if data else Runtime.get().load_program(path)
    for at, output in enumerate(program.load_method("forward").execute(inputs)):
        in_memory_order = output.permute(output.dim_order()).flatten()
        Path(f"{prefix}-{at}.bin").write_bytes(in_memory_order.view(torch.uint8).numpy().tobytes())


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
