"""Compiles a partition to bytecode."""

from typing import Any

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram

from tinyvm import machine


class TinyVmBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> PreprocessResult:
        registers = {node: register for register, node in enumerate(edge_program.graph.nodes)}
        words = [len(edge_program.graph.find_nodes(op="placeholder"))]
        for node in edge_program.graph.nodes:
            if node.op == "call_function":
                words += [machine.OPCODES[node.target.__name__], *(registers[operand] for operand in node.args)]
            elif node.op == "output":
                words += [machine.RETURN, *(registers[result] for result in node.args[0])]
        return PreprocessResult(machine.assemble(words))
