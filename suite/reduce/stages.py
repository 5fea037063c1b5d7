"""The flow's part of a script: its stages and factories as Python source.

A flow whose stages and runner are the usual ones needs nothing for this. Any other gives a `recipe`, which returns
source that defines some of these functions:

    quantize(module, calibrate) -> module       lower(program) -> EdgeProgramManager
    serialize(edge) -> bytes                    run(edge, pte, samples) -> the flat outputs of each sample
    make_partitioner()   make_quantizer()   make_passes()   make_compile_config()

The rest are filled in, and `torch` is imported. `lower = USUAL` says that the flow's own stage makes the same program
as the usual one. A `run` that does not use `pte` gets None for it. What the recipe imports from etsuite is
copied into the script.
"""

import ast
import inspect
import re
from collections.abc import Sequence
from typing import Any

from etsuite.flow import passes
from etsuite.flow.definition import TestFlow
from etsuite.flow.runners import HostRuntime
from etsuite.reduce.source import NoSource, Source, statements
from etsuite.reports.record import Result

_FACTORIES = ("partitioner", "quantizer", "passes", "compile_config")

_QUANTIZE = """\
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

def quantize(module, calibrate):
    prepared = prepare_pt2e(module, make_quantizer())
    calibrate(prepared)
    return convert_pt2e(prepared)
"""
_SERIALIZE = """\
def serialize(edge):
    return edge.to_executorch().buffer
"""
_SERIALIZE_STATE = """\
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

def serialize(edge):
    return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass({state})])).buffer
"""
_RUN = """\
def run(edge, pte, samples):
    program = Runtime.get().load_program(pte)
    method = program.load_method("forward")
    return [method.execute(sample) for sample in samples]
"""
_QUANTIZED_IO = """\
import dataclasses
from executorch.exir.passes.quantize_io_pass import quantize_input, quantize_output

def strip_conversions(program):
    specs, returned = program.graph_signature.output_specs, program.graph.output_node().args[0]
    for at in {outputs}:
        specs[at].arg = dataclasses.replace(specs[at].arg, name=returned[at].args[0].name)
    inputs = {{at: quantize_input(program, at) for at in {inputs}}}
    outputs = {{at: quantize_output(program, at) for at in {outputs}}}
    program.graph_module.recompile()

    def to_integers(sample):
        sample = list(sample)
        for at, (scale, zero_point, low, high, dtype) in inputs.items():
            sample[at] = (torch.round(sample[at] * (1 / scale)) + zero_point).clamp(low, high).to(dtype)
        return sample

    def to_floats(values):
        values = list(values)
        for at, (scale, zero_point, *_) in outputs.items():
            values[at] = (values[at].float() - zero_point) * scale
        return values

    return to_integers, to_floats
"""
_PASS = """\
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

def lower(program):
    edge = to_edge_transform_and_lower(program, compile_config={config})
    edge = edge.transform([make_pass({argument})])
{check}    return edge
"""
_REMOVED = """\
    left = {{getattr(node.target, "__name__", "") for node in edge.exported_program().graph.nodes}} & {{{names}}}
    assert not left, f"the pass should remove {{left}}, and did not"
"""


def quantized_io(result: Result) -> tuple[list[int], list[int]]:
    """The positions of the inputs and of the outputs that are integers in the program."""
    inputs, outputs = (
        [at for at, known in enumerate(side) if known] for side in (result.input_quant, result.output_quant)
    )
    return inputs, outputs


def runs_the_pte(flow: TestFlow, result: Result) -> bool:
    """Serializing rewrites the edge program, so it is left out for a `run` that reads only that."""
    if not flow.recipe or _on_plain_runtime(flow, result):
        return flow.serialize or not result.delegates
    own = [text for node, text in statements(flow.recipe(flow)) if "run" in _defined(node)]
    return flow.serialize and (not own or "pte" in _words(own[-1]))


def _on_plain_runtime(flow: TestFlow, result: Result) -> bool:
    """With nothing delegated, the pipeline uses the real runtime whatever the flow's runner is."""
    return flow.partitioner is not None and not result.delegates


def flow_source(flow: TestFlow, result: Result, state: Sequence[str], rest: str) -> tuple[list[str], list[str]]:
    """What the `rest` of a script calls, and sentences on where that departs from the flow."""
    factories: dict[str, Any] = {f"make_{name}": getattr(flow, name) for name in _FACTORIES}
    recipe = flow.recipe(flow) if flow.recipe else ""
    if getattr(stage := flow.stages.get("lower"), "func", None) is passes._apply:
        factories["make_pass"] = stage.args[0]  # type: ignore[union-attr]
        recipe += _pass_recipe(flow, factories["make_pass"], result)
    parts = [(_defined(node), text) for node, text in statements(recipe)]
    covered = {name for names, _ in parts for name in names}
    parts = [(names, text) for names, text in parts if not text.endswith("= USUAL")]

    own = [f"{name} stage" for name in flow.stages if name not in covered and f"= {name}(" in rest]
    if _on_plain_runtime(flow, result):
        parts = [(names, text) for names, text in parts if "run" not in names]
    elif "= run(" in rest and "run" not in covered and type(flow.runner).run is not HostRuntime.run:
        own.append("runner")
    gaps = [f"The flow has its own {part} and no recipe for it, so the script uses the usual one." for part in own]

    inputs, outputs = quantized_io(result)
    usual = {
        "quantize": _QUANTIZE,
        "lower": _lower(flow),
        "serialize": _SERIALIZE_STATE.format(state=list(state)) if state else _SERIALIZE,
        "run": _RUN,
        "strip_conversions": _QUANTIZED_IO.format(inputs=inputs, outputs=outputs),
    }
    given = {name for names, _ in parts for name in names}
    parts += [({name}, text) for name, text in usual.items() if name not in given]
    order = [*factories, "", *usual]
    blocks = _reachable(
        sorted(parts, key=lambda part: max(order.index(n if n in order else "") for n in part[0] or [""])), rest
    )

    text = "\n".join(blocks)
    source = Source({*_words(rest), *_words(text), *factories})
    for name, factory in factories.items():
        if f"{name}(" in text and name not in given:
            try:
                source.add_factory(name, factory)
            except NoSource as error:
                gaps.append(f"The flow's {name[5:]} cannot be written as Python, since {error}. Fill in {name}.")
                source.blocks.append(f"def {name}():\n    raise NotImplementedError")
    blocks = [block for block in blocks if not source.add_import(block)]
    return [*source.blocks, *blocks], gaps


def _lower(flow: TestFlow) -> str:
    options = ["transform_passes=list(make_passes())"] * bool(flow.passes)
    options += ["partitioner=partitioner if isinstance(partitioner, list) else [partitioner]"] * bool(flow.partitioner)
    arguments = "".join(f"        {option},\n" for option in ["program", *options, f"compile_config={_config(flow)}"])
    return (
        "from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower\n\ndef lower(program):\n"
        + "    partitioner = make_partitioner()\n" * bool(flow.partitioner)
        + f"    return to_edge_transform_and_lower(\n{arguments}    )\n"
    )


def _config(flow: TestFlow) -> str:
    return "make_compile_config()" if flow.compile_config else "EdgeCompileConfig(_check_ir_validity=False)"


def _pass_recipe(flow: TestFlow, make_pass: Any, result: Result) -> str:
    wants_program = "exported_program" in inspect.signature(make_pass).parameters
    kept = (
        re.findall(r"\w+\.\w+\.\w+", result.message) if (result.verdict, result.stage) == ("mismatch", "lower") else []
    )
    return "\n" + _PASS.format(
        config=_config(flow),
        argument="exported_program=edge.exported_program()" * wants_program,
        check=_REMOVED.format(names=", ".join(map(repr, kept))) if kept else "",
    )


def _defined(node: ast.stmt) -> set[str]:
    """Empty for a statement that is there for its effect."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names}
    if isinstance(node, ast.Import):
        return {alias.asname or alias.name for alias in node.names if alias.asname or "." not in alias.name}
    return {target.id for target in getattr(node, "targets", ()) if isinstance(target, ast.Name)}


def _reachable(parts: list[tuple[set[str], str]], rest: str) -> list[str]:
    """A script ends at the failing stage, and so needs nothing of the later ones."""
    used, kept = _words(rest), set()
    for _ in parts:
        for at, (names, text) in enumerate(parts):
            if at not in kept and (not names or names & used):
                kept.add(at)
                used |= _words(text)
    return [parts[at][1] for at in sorted(kept)]


def _words(text: str) -> set[str]:
    """The names that the text uses or defines."""
    nodes = list(ast.walk(ast.parse(text)))
    defined = (_defined(node) for node in nodes if isinstance(node, ast.stmt))
    return {node.id for node in nodes if isinstance(node, ast.Name)}.union(*defined)
