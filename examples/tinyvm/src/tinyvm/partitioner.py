"""Chooses the nodes that the machine can run. Weights stay outside, and reach a partition as inputs."""

from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from tinyvm.backend import TinyVmBackend
from tinyvm.machine import OPCODES


def _is_float32(operand: Any) -> bool:
    value = operand.meta.get("val") if isinstance(operand, torch.fx.Node) else None
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _is_supported(_submodules: Any, node: torch.fx.Node) -> bool:
    known = node.op == "call_function" and getattr(node.target, "__name__", "") in OPCODES
    return known and not node.kwargs and all(map(_is_float32, node.args))  # no instruction has a place for `alpha`


class TinyVmPartitioner(Partitioner):
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        support = create_op_support(_is_supported)
        finder = CapabilityBasedPartitioner(exported_program.graph_module, support, allows_single_node_partition=True)
        tags = {}
        for partition in finder.propose_partitions():
            tags[tag := f"tinyvm{partition.id}"] = DelegationSpec(TinyVmBackend.__name__, [])
            for node in partition.nodes:
                node.meta["delegation_tag"] = tag
        return PartitionResult(exported_program, tags)
