"""What is found out about a model's quantization loss, and its text for the terminal."""

import json
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
from tabulate import tabulate

from etsuite.operator_facts import short_op
from etsuite.reports.results.record import Verdict

_ROWS = 8


class Range(msgspec.Struct, frozen=True):
    """A tensor that a layer rounds: its finite values in the float model, and the step that it is rounded to."""

    role: Literal["input", "weight", "output"]
    low: float
    high: float
    scale: float | None  # the largest, if each channel has its own; null if it is chosen at run time


class Layer(msgspec.Struct, frozen=True, kw_only=True):
    """One operator of the float model, with those that are fused to it or only pass its values on."""

    module: str  # the innermost that calls it; empty for the model's own forward
    op: str  # "aten.linear.default", or "input" or "output" where the quantizer rounds those by themselves
    node: str  # its name in the exported float model, or among the parts that the quantizer split an operator into
    snr_db: float  # of its own output, when no other layer is quantized
    gain_db: float  # what the model gains if only this layer is left in float
    alone_db: float  # the model's SNR when no other layer is quantized
    ranges: list[Range]


class FloatLayers(msgspec.Struct, frozen=True, kw_only=True):
    """Layers to leave in float, and what came of quantizing and running the model again with `setup`."""

    layers: list[Layer]
    setup: str  # Python that changes a quantizer named `quantizer`
    estimated_db: float
    smallest: bool  # every smaller set was tried in eager, and is under the target
    fell_short: dict[int, float] = {}  # the size and the SNR of each smaller set that was checked first
    verdict: Verdict = "not_run"
    message: str = ""
    graph_snr_db: float | None = None  # of the newly quantized graph, in eager
    snr_db: float | None = None  # of the backend's outputs
    reached: bool = False  # the backend's outputs are right, and over the target
    delegated_ops: int = 0
    cpu_ops: int = 0


class LayerReport(msgspec.Struct, frozen=True, kw_only=True):
    target_db: float
    snr_db: float | None = None  # of the quantized graph in eager
    samples: int = 0  # that the ranking was measured on
    layers: list[Layer] = []  # the most costly first
    float_layers: FloatLayers | None = None
    note: str = ""  # why there is no ranking, or no set of layers for a model under the target


def render(report: LayerReport) -> str:
    if report.snr_db is None:
        return report.note
    side = "under" if report.snr_db < report.target_db else "which meets"
    chosen = report.float_layers.layers if report.float_layers else []
    # Where several layers each spoil the result, none gains anything, and only `alone_db` shows them.
    worst = min(report.layers, key=lambda layer: layer.alone_db)
    shown = [layer for at, layer in enumerate(report.layers) if at < _ROWS or layer in chosen or layer is worst]
    lines = [
        f"The quantized graph is {report.snr_db:.1f} dB from the float model, {side} the target of "
        f"{report.target_db:g} dB. Layers by cost, in dB ({len(shown)} of {len(report.layers)}):",
        _table(shown, chosen),
        "  gain: for the model, with only this layer in float. alone, own: the SNR of the model and of this layer,",
        "  with only this layer quantized. range, scale: of the activation with the largest step.",
    ]
    if report.float_layers:
        lines += ["", *_advice(report.float_layers, len(report.layers))]
    return "\n".join([*lines, "", report.note] if report.note else lines)


def _table(layers: list[Layer], chosen: list[Layer]) -> str:
    rows = [
        (
            "*" if layer in chosen else "",
            layer.module or "(model)",
            layer.node if layer.node.startswith(short_op(layer.op)) else f"{layer.node} ({short_op(layer.op)})",
            f"{layer.gain_db:+.1f}",
            f"{layer.alone_db:.1f}",
            f"{layer.snr_db:.1f}",
            *_coarsest(layer.ranges),
        )
        for layer in layers
    ]
    headers = ("", "module", "node", "gain", "alone", "own", "range", "scale")
    aligned = ("left", "left", "left", "right", "right", "right", "left", "left")
    return tabulate(rows, headers, "plain", disable_numparse=True, colalign=aligned)


def _coarsest(ranges: list[Range]) -> tuple[str, str]:
    activations = [found for found in ranges if found.role != "weight"] or ranges
    if not activations:
        return "", ""
    found = max(activations, key=lambda found: (found.scale or 0.0, found.high - found.low))
    return (
        f"{found.role} {found.low:.3g} to {found.high:.3g}",
        "dynamic" if found.scale is None else f"{found.scale:.3g}",
    )


def _advice(found: FloatLayers, total: int) -> list[str]:
    count = len(found.layers)
    subject = "the layer" if count == 1 else f"the {count} layers"
    if found.fell_short:
        size = " ".join(f"A set of {size} gave only {snr:.2f} dB." for size, snr in found.fell_short.items())
    elif found.smallest:
        size = "No smaller set reaches the target in eager."
    else:
        size = "In eager none of them can be dropped, but not every smaller set was tried."
    return [
        f"With {subject} marked * in float, {_outcome(found)}",
        size,
        *(["That leaves nothing quantized."] if count == total else []),
        *(["The backend then takes none of the model."] if found.verdict == "fallback" else []),
        "Put these lines before prepare_pt2e(model, quantizer):" if found.reached else "The set-up that was tried:",
        "",
        textwrap.indent(found.setup, "    "),
    ]


def _outcome(found: FloatLayers) -> str:
    ended = f"{found.verdict}: {found.message}" if found.message else found.verdict
    if found.graph_snr_db is None:
        return f"the estimate is {found.estimated_db:.1f} dB, but quantizing again did not work ({ended})."
    if found.snr_db is None:
        return f"the graph is {found.graph_snr_db:.1f} dB in eager, but the backend gave no outputs ({ended})."
    where = f"; {found.delegated_ops} operators delegated, {found.cpu_ops} on the CPU" if found.delegated_ops else ""
    if found.reached:
        return f"the model is {found.snr_db:.1f} dB. Checked: quantized again and run ({found.verdict}{where})."
    return (
        f"the graph is {found.graph_snr_db:.1f} dB in eager, but the check failed: "
        f"the backend's outputs are {found.snr_db:.1f} dB ({ended}{where})."
    )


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
