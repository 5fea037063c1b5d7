"""The steps of a program that keeps its weights in a .ptd file."""

from pathlib import Path
from typing import Any

from etsuite.steps.lowering import lower_program, serialize_program
from etsuite.steps.running import DATA_FILE


def lower_with_external_weights(program: Any, partitioner: Any) -> Any:
    """A delegate looks for this tag on each weight that it takes."""
    signature = program.graph_signature
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name not in signature.user_inputs:
            node.meta["custom"] = {**node.meta.get("custom", {}), "delegate_constant_tag": Path(DATA_FILE).stem}
    return lower_program(program, partitioner)


def serialize_with_external_weights(edge: Any, workdir: Path) -> Any:
    program = serialize_program(edge, external_constants=lambda node: Path(DATA_FILE).stem)
    program.write_tensor_data_to_file(workdir)
    return program
