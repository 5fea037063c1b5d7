"""The flow's part of a script: the source of its steps and factories, or what its `recipe` gives in their place.

docs/add-a-flow.md describes steps, and docs/flows.md recipes.
"""

import ast
from collections.abc import Mapping

from etsuite.flow.definition import TestFlow
from etsuite.flow.runners import HostRuntime
from etsuite.flow.steps import FACTORIES, Step, arguments_of
from etsuite.reduce.source import NoSource, Source, statements
from etsuite.reports.results.record import Result

# The functions that a script's `main` calls, with their parameters.
_FUNCTIONS = {"quantize": "module, calibrate", "lower": "program", "serialize": "edge", "run": "edge, pte, samples"}
_WORKDIR = ["import tempfile", "from pathlib import Path", "WORKDIR = tempfile.TemporaryDirectory()"]

Part = tuple[set[str], str]  # the names that a statement defines, and its text


def quantized_io(result: Result) -> tuple[list[int], list[int]]:
    """The positions of the inputs and of the outputs that are integers in the program."""
    inputs, outputs = (
        [at for at, known in enumerate(side) if known] for side in (result.input_quant, result.output_quant)
    )
    return inputs, outputs


def runs_the_pte(flow: TestFlow, result: Result) -> bool:
    """Serializing rewrites the edge program, so it is left out for a `run` that reads only that."""
    if own := [text for names, text in _recipe(flow, result) if "run" in names and not text.endswith("= USUAL")]:
        return flow.serialize and "pte" in _words(own[-1])
    return "pte" in arguments_of("run", _runner_step(flow, result) or HostRuntime.step)


def flow_source(flow: TestFlow, result: Result, rest: str, to_run: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the source that the `rest` of a script needs, and sentences on where that departs from the flow.

    `to_run` holds the expressions for the `program` and the `calls` that a runner's step may ask for.
    """
    recipe = _recipe(flow, result)
    covered = {name for names, _ in recipe for name in names}
    recipe = [(names, text) for names, text in recipe if not text.endswith("= USUAL")]
    given = {name for names, _ in recipe for name in names}
    called = _words("\n".join([rest, *_reachable(recipe, rest)]))
    source = Source({*called, *given, *_FUNCTIONS, "WORKDIR", *(f"make_{field}" for field in FACTORIES)})
    for _, text in statements(rest):
        source.add_import(text)

    functions, gaps = [], []
    for name in (name for name in _FUNCTIONS if name in called and name not in given):
        step = _runner_step(flow, result) if name == "run" else flow.step(name)
        without_step = not step or (name in flow.stages and name not in flow.steps)
        if without_step and name not in covered:
            part = f"{name} stage" if step else "runner"
            gaps.append(f"The flow has its own {part} and no recipe for it, so the script uses the usual one.")
        try:
            functions.append(_function(source, flow, name, step or HostRuntime.step, to_run if name == "run" else {}))
        except NoSource as error:
            gaps.append(f"The flow's {name} step cannot be written as Python, since {error}. Fill in {name}.")
            functions.append(f"def {name}({_FUNCTIONS[name]}):\n    raise NotImplementedError")

    blocks = [*_reachable(recipe, "\n".join([rest, *functions])), *functions]
    used = _words("\n".join(blocks))
    for field in FACTORIES:
        if (name := f"make_{field}") in used and name not in given:
            try:
                source.add_factory(name, getattr(flow, field))
            except NoSource as error:
                gaps.append(f"The flow's {field} cannot be written as Python, since {error}. Fill in {name}.")
                source.blocks.append(f"def {name}():\n    raise NotImplementedError")
    blocks = [block for block in blocks if not source.add_import(block)]
    return [*(_WORKDIR if "WORKDIR" in used else []), *source.blocks, *blocks], gaps


def _function(source: Source, flow: TestFlow, name: str, step: Step, given: Mapping[str, str]) -> str:
    """Return a function that hands the step the arguments that it asks for."""
    defined = {defined for names, _ in _statements(flow) for defined in names}
    values = {"workdir": "Path(WORKDIR.name)", **given}
    for field in FACTORIES:
        # A flow that quantizes in a stage of its own leaves a quantizer to fill in.
        needed = getattr(flow, field) or f"make_{field}" in defined or (field == "quantizer" and not flow.steps)
        values[field] = f"make_{field}()" if needed else "None"
    call = source.call(step, [f"{key}={values.get(key, key)}" for key in arguments_of(name, step)])
    return f"def {name}({_FUNCTIONS[name]}):\n    return {call}{'.buffer' if name == 'serialize' else ''}"


def _on_plain_runtime(flow: TestFlow, result: Result) -> bool:
    """Where the backend took nothing, the pipeline uses the real runtime whatever the flow's runner is."""
    return flow.is_delegated and not result.delegates and not result.taken and result.evidence in ("runtime", "none")


def _runner_step(flow: TestFlow, result: Result) -> Step | None:
    """A subclass with a `run` of its own does not do what the step that it inherits does."""
    if _on_plain_runtime(flow, result):
        return HostRuntime.step
    for cls in type(flow.runner).__mro__:
        if {"step", "step_for"} & vars(cls).keys():
            break
        if "run" in vars(cls):
            return None
    if hasattr(flow.runner, "step_for"):
        return flow.runner.step_for(result)
    return getattr(flow.runner, "step", None)


def _statements(flow: TestFlow) -> list[Part]:
    return [(_defined(node), text) for node, text in statements(flow.recipe(flow) if flow.recipe else "")]


def _recipe(flow: TestFlow, result: Result) -> list[Part]:
    unused = flow.partitioner is not None and _on_plain_runtime(flow, result)
    return [(names, text) for names, text in _statements(flow) if not (unused and "run" in names)]


def _defined(node: ast.stmt) -> set[str]:
    """Empty for a statement that is there for its effect."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names}
    if isinstance(node, ast.Import):
        return {alias.asname or alias.name for alias in node.names if alias.asname or "." not in alias.name}
    return {target.id for target in getattr(node, "targets", ()) if isinstance(target, ast.Name)}


def _reachable(parts: list[Part], rest: str) -> list[str]:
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
