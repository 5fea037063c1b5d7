"""The bytecode and its interpreter.

A program starts with its number of inputs. They fill the first registers, and each instruction fills the next.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy

RETURN = 0
# An opcode is a position in this table, from 1. An instruction is its opcode, then a register for each operand.
INSTRUCTIONS: list[tuple[str, int, Callable[..., Any]]] = [
    ("aten.add.Tensor", 2, numpy.add),
    ("aten.sub.Tensor", 2, numpy.subtract),
    ("aten.mul.Tensor", 2, numpy.multiply),
    ("aten.mm.default", 2, numpy.matmul),
    ("aten.relu.default", 1, lambda x: numpy.maximum(x, 0)),
    ("aten.sigmoid.default", 1, lambda x: 1 / (1 + numpy.exp(-x))),
]
OPCODES = {name: opcode for opcode, (name, _, _) in enumerate(INSTRUCTIONS, start=1)}


def assemble(words: Sequence[int]) -> bytes:
    return numpy.array(words, dtype="<u4").tobytes()


def execute(bytecode: bytes, arguments: Sequence[numpy.ndarray]) -> list[numpy.ndarray]:
    words = iter(numpy.frombuffer(bytecode, dtype="<u4").tolist())
    registers = list(arguments[: next(words)])
    while (opcode := next(words)) != RETURN:
        _, operands, kernel = INSTRUCTIONS[opcode - 1]
        registers.append(numpy.asarray(kernel(*(registers[next(words)] for _ in range(operands)))))
    return [registers[register] for register in words]
