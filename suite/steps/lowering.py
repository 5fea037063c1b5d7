"""From a module to the bytes of a .pte."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def export_program(
    module: torch.nn.Module, inputs: Any, dynamic_shapes: Any = None, strict: bool = False, writes: bool = False
) -> torch.export.ExportedProgram:
    """If the model `writes` to a buffer or an input, a trainable weight must not make that need a gradient."""
    import torch

    with torch.set_grad_enabled(not writes):
        return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, strict=strict)


def lower_program(
    program: torch.export.ExportedProgram, partitioner: Any = None, passes: Any = None, compile_config: Any = None
) -> Any:
    """By default an operator outside the core set is no error yet, since it may have a kernel all the same."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    several = isinstance(partitioner, list | tuple)
    return to_edge_transform_and_lower(
        program,
        transform_passes=None if passes is None else list(passes),
        partitioner=list(partitioner) if several else [] if partitioner is None else [partitioner],
        compile_config=compile_config or EdgeCompileConfig(_check_ir_validity=False),
    )


def serialize_program(edge: Any) -> Any:
    """Without the pass that initializes it, a buffer that the model writes starts as whatever its memory held."""
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    signature = edge.exported_program().graph_signature
    written = signature.buffers_to_mutate.values()
    state = [name for name, buffer in signature.inputs_to_buffers.items() if buffer in written]
    return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(state)] if state else []))
