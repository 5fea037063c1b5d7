"""From a module to the bytes of a .pte."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from etsuite.steps.eager import split_arguments

if TYPE_CHECKING:
    import torch


def export_program(
    module: torch.nn.Module, inputs: Any, dynamic_shapes: Any = None, strict: bool = False, writes: bool = False
) -> torch.export.ExportedProgram:
    """If the model `writes` to a buffer or an input, a trainable weight must not make that need a gradient."""
    import torch

    with torch.set_grad_enabled(not writes):
        return torch.export.export(module, *split_arguments(inputs), dynamic_shapes=dynamic_shapes, strict=strict)


def lower_program(program: Any, partitioner: Any = None, passes: Any = None, compile_config: Any = None) -> Any:
    """`program` may be a dict of methods. An operator outside the core set is no error yet: it may have a kernel."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    several = isinstance(partitioner, list | tuple)
    return to_edge_transform_and_lower(
        program,
        transform_passes=None if passes is None else list(passes),
        partitioner=list(partitioner) if several else [] if partitioner is None else [partitioner],
        compile_config=compile_config or EdgeCompileConfig(_check_ir_validity=False),
    )


def serialize_program(edge: Any, **config: Any) -> Any:
    """Without the pass that initializes it, a buffer that the model writes starts as whatever its memory held."""
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    signatures = [edge.exported_program(method).graph_signature for method in sorted(edge.methods)]
    written = {buffer for signature in signatures for buffer in signature.buffers_to_mutate.values()}
    state = [name for each in signatures for name, buffer in each.inputs_to_buffers.items() if buffer in written]
    if state and len(signatures) > 1:  # or else each method would have a copy of its own
        config["memory_planning_pass"] = MemoryPlanningPass(share_mutable_buffers=True)
        config["emit_mutable_buffer_names"] = True
    passes = [InitializedMutableBufferPass(state)] if state else []
    return edge.to_executorch(ExecutorchBackendConfig(passes=passes, **config))
