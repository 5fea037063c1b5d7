"""The lines that leave layers in float. The check runs the very text that the user is given.

Quantizers have no common way to leave a layer out, and some have none. But `prepare_pt2e` calls every quantizer's
`prepare_obs_or_fq_callback` once the observers are made and before they are inserted. Taking a node out at that
point is safe even if its neighbours share its observer.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

_WIDTH = 100
_CALLBACK = """\
def leave_in_float(model, observers, inherited=quantizer.prepare_obs_or_fq_callback):
    inherited(model, observers)
    for node in model.graph.nodes:
        modules = {path for path, _ in (node.meta.get("nn_module_stack") or {}).values()}
        if modules.intersection(FLOAT_MODULES) or node.name in FLOAT_NODES:
            node.meta.pop("quantization_annotation", None)
            node.meta.pop("custom", None)  # where a quantizer may tell its backend that the node is quantized
            observers.pop(node, None)
quantizer.prepare_obs_or_fq_callback = leave_in_float"""


def write_setup(modules: Sequence[str], nodes: Sequence[str]) -> str:
    return "\n".join([_assignment("FLOAT_MODULES", modules), _assignment("FLOAT_NODES", nodes), _CALLBACK])


def _assignment(variable: str, names: Sequence[str]) -> str:
    line = f"{variable} = {json.dumps(names, ensure_ascii=False)}"
    return line if len(line) <= _WIDTH else f"{variable} = {json.dumps(names, ensure_ascii=False, indent=4)}"


def quantizer_with(setup: str, make_quantizer: Callable[[], Any]) -> Any:
    quantizer = make_quantizer()
    exec(setup, {"quantizer": quantizer})
    return quantizer
