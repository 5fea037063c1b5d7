"""Operators that have no kernel: a limit of ExecuTorch if the case has them, and an error of whoever put them in."""

import contextlib
import re
from collections.abc import Callable, Collection

from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import ExportedProgram

from etsuite.evaluator import nodes
from etsuite.operator_facts import short_op


def without_out_variant(error: Exception) -> list[str]:
    """ExecuTorch names these only in the text of its exception."""
    return sorted(re.findall(r"'(\w+::[\w.]+)'", str(error))) if "Missing out variants" in str(error) else []


def put_in(
    absent: Collection[str], own: Collection[str], export: Callable[[], dict[str, ExportedProgram]]
) -> list[str]:
    """Those of the `absent` operators that the case does not have. `own` holds the ones that it is known to have."""
    if suspects := not_among(absent, own):
        # ExecuTorch's own decompositions add operators too, so see what lowering with no backend gives.
        with contextlib.suppress(Exception):  # then the known ones decide
            plain = to_edge(export(), compile_config=EdgeCompileConfig(_check_ir_validity=False))
            modules = [plain.exported_program(method).graph_module for method in plain.methods]
            return not_among(suspects, nodes.count(node for module in modules for node in nodes.operators_of(module)))
    return suspects


def not_among(names: Collection[str], known: Collection[str]) -> list[str]:
    def plain(name: str) -> tuple[str, str]:
        namespace, _, rest = name.replace("::", ".").partition(".")
        return namespace, short_op(rest.partition(".")[0]).removesuffix("_copy")

    held = set(map(plain, known))
    return [name for name in names if plain(name) not in held]
