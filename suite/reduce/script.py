"""Writes the script: the reduced model, the flow's stages as far as the failing one, and a check."""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from etsuite.flow.definition import TestFlow
from etsuite.reduce.source import imports_etsuite, statements
from etsuite.reduce.stages import flow_source, quantized_io, runs_the_pte
from etsuite.reports.results.record import STAGES, Result
from etsuite.reports.results.text import printable
from etsuite.sketch import render
from etsuite.sketch.graph import Sketch
from etsuite.steps import eager, integer_io, lowering, methods, quantizing, running

FIXED = "The failure is gone."
# What a script's `main` calls whatever the flow is.
_STEPS = (
    *(lowering.export_program, quantizing.observe, quantizing.before_rounding, running.run_pte),
    *(methods.method_of, methods.all_calls, methods.observe_method, methods.as_one_graph, running.run_graph),
    *(eager.call_model, eager.returned_inputs, eager.in_model_order),
    *(integer_io.strip_conversions, integer_io.to_integers, integer_io.to_floats),
)
_SEVERAL_METHODS = """\
METHODS = {methods}  # the one that each sample calls
STATE = {state}  # the buffers that they share

def case():
    from etsuite import Subject  # only `etsuite check` calls this

    return Subject(Model().eval(), samples(), methods=METHODS)
"""
_TOOLS_ON_PATH = """\
import os
import sysconfig

os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")  # for the backend's tools
"""


@dataclass
class Script:
    text: str
    stored: dict[str, torch.Tensor]  # goes beside it, with the suffix .pt
    gaps: list[str]  # where it departs from the flow


@dataclass
class ScriptWriter:
    sketch: Sketch
    flow: TestFlow
    result: Result
    check: str  # source, for wrong numbers
    timeout: float

    def __post_init__(self) -> None:
        result = self.result
        self._last = "export" if result.wrong_before_lowering and result.stage == "compare" else result.stage
        if result.stage == "serialize" and result.at_fault:
            self._last = "run"  # a kernel is missing, which plain calls show only as the program is loaded
        self._quantizes = self.flow.quantize and not any(".dequantize_" in step.target for step in self.sketch.steps)

    def write(self, headline: str) -> Script:
        literals = render.Literals()
        model = self._model(literals)
        uses = "".join(model)
        head = ["import torch", "aten = torch.ops.aten"]
        head += [f"import {name}" for name in ("math", "operator") if f" = {name}." in uses]
        if re.search(r"\b(inf|nan)\b", uses):
            head.append("from math import inf, nan")
        if "noise(" in uses:
            head.append("from etsuite.sketch.render import noise")
        if literals.stored:
            head += ["from pathlib import Path", 'DATA = torch.load(Path(__file__).with_suffix(".pt"))']
        if self._reaches("lower") or "quantized_decomposed" in uses:
            # In this order: the other way round, some kernels are registered wrongly.
            head.append("import executorch.runtime")
            if self.flow.quantize or "quantized_decomposed" in uses:
                head.append("import executorch.kernels.quantized")
        if "quantized_decomposed" in uses:
            head.append("import executorch.exir  # registers the quantized operators")
        if self._reaches("lower") and self.flow.requires:
            head.append(_TOOLS_ON_PATH)
        main = self._main()
        # The model's own variables are left out: they are local, and may be named like a stage.
        rest = "\n".join([*head, "Model, samples, calibration, METHODS, STATE", self.check, main])
        stages, gaps = flow_source(self.flow, self.result, rest, self._to_run)
        text = _assembled([*head, *model, *stages, self.check, main])
        notes = [headline, "Exits with a non-zero status while the failure is there.", *gaps]
        comment = "\n#\n".join(
            textwrap.fill(printable(note), 118, initial_indent="# ", subsequent_indent="# ") for note in notes
        )
        # Python reads an encoding from the first two lines, so other people's text stays below them.
        return Script(f"#!/usr/bin/env python3\n#\n{comment}\n\n{text}", literals.stored, gaps)

    def _model(self, literals: render.Literals) -> list[str]:
        """Return the source of the model, of its inputs, and of the function that `etsuite check` takes."""
        sketch = self.sketch
        samples = sketch.by_call(sketch.samples)
        blocks = [render.model_source(sketch, literals), render.samples_source("samples", samples, literals)]
        if sketch.calibration:
            blocks.append(render.samples_source("calibration", sketch.calibration, literals))
        if sketch.named_methods:
            state = [f"model.{name}" for name in sketch.trace.state]
            return [*blocks, _SEVERAL_METHODS.format(methods=sketch.named_methods, state=state)]
        shapes = render.dynamic_shapes_source(sketch)
        return [*blocks, f"def case():\n    return Model().eval(), samples()[0], {shapes}"]

    @property
    def _to_run(self) -> dict[str, str]:
        """The expressions for what a runner's step may ask for."""
        calls = repr([(method.name, len(method.inputs)) for method in self.sketch.methods])
        if not self.sketch.named_methods:
            return {"program": "edge.exported_program()", "calls": calls}
        programs = "{name: edge.exported_program(name) for name in METHODS}"
        return {"program": f"as_one_graph({programs}, METHODS, STATE)", "calls": calls}

    @property
    def _flat_samples(self) -> str:
        return "[sum(samples(), ())]" if self.sketch.named_methods else "samples()"

    def _reaches(self, stage: str) -> bool:
        return STAGES.index(stage) <= STAGES.index(self._last)

    def _main(self) -> str:
        lines = []
        if self.result.verdict == "timeout":
            lines.append(f"faulthandler.dump_traceback_later({self.timeout:g}, exit=True)")
        lines += self._export_methods() if self.sketch.named_methods else self._export_forward()
        lines += self._from_lower_on()
        if self.result.stage == "compare":
            lines += ["for got, wanted in zip(actual, expected):", "    check(got, wanted)"]
        body = textwrap.indent("\n".join([*lines, f'print("{FIXED}")']), " " * 4)
        called = body
        if self._reaches("run") and not runs_the_pte(self.flow, self.result):
            called += self._to_run["program"]
        imports = [f"from {step.__module__} import {step.__name__}" for step in _STEPS if f"{step.__name__}(" in called]
        imports += [f"import {name}" for name in ("copy", "faulthandler") if f"{name}." in body]
        return "\n\n".join([*imports, f"def main():\n{body}", 'if __name__ == "__main__":\n    main()'])

    @property
    def _export_options(self) -> str:
        trace = self.sketch.trace
        options = {"strict": self.flow.strict, "writes": bool(trace.state or trace.written)}
        return "".join(f", {name}=True" for name, is_set in options.items() if is_set)

    def _export_methods(self) -> Iterator[str]:
        """Yield the lines that export and quantize each method, and that work out the right outputs."""
        yield "model = Model().eval()"
        yield "calls = list(zip(METHODS, samples()))"
        yield "program = {}"
        yield "for name, inputs in calls:"
        yield f"    program[name] = export_program(method_of(model, name), inputs{self._export_options})"
        if self._quantizes:
            yield "    module = program[name].module(check_guards=False)"
            yield "    calibrate = lambda prepared: observe_method(prepared, name, model, calls, STATE)"
            yield "    quantized = quantize(module, calibrate)"
            if self._reaches("export"):
                yield f"    program[name] = export_program(quantized, inputs{self._export_options})"
        if self.result.stage == "compare":
            graph = f"run_graph(as_one_graph(program, METHODS, STATE), {self._flat_samples})"
            yield self._expectation(graph, "call_model(all_calls(Model(), METHODS), [samples()])")

    def _expectation(self, graph: str, model: str) -> str:
        """Return the line that gives `expected`, from the expressions for the outputs of the graph and the model."""
        if not self._reaches("run"):
            return f"actual, expected = {graph}, {model}"
        if self._quantizes:
            return f"expected = {graph}  # the quantized graph"
        return f"expected = {model}"

    def _export_forward(self) -> Iterator[str]:
        """Yield the same lines for a model that has only `forward`."""
        trace, result = self.sketch.trace, self.result
        export = f"inputs, dynamic_shapes{self._export_options}"
        samples = f"samples(), {list(trace.written)}" if trace.written else "samples()"
        yield "model, inputs, dynamic_shapes = case()"
        yield f"program = export_program(model, {export})"
        if self._quantizes:
            yield "\ndef calibrate(prepared):"
            yield f"    observe(prepared, {'calibration' if self.sketch.calibration else 'samples'}())"
            if result.stage == "quantize" and self.check:
                yield f"    expected = call_model(Model(), {samples})"
                yield f"    for got, wanted in zip(before_rounding(prepared, {samples}), expected):"
                yield "        check(got, wanted)"
            yield "\nquantized = quantize(program.module(check_guards=False), calibrate)"
            if self._reaches("export"):
                yield f"program = export_program(quantized, {export})"
        if result.stage == "compare" or (self._reaches("run") and self._takes_integers):
            program = "copy.deepcopy(program)" if trace.state else "program"
            graph = f"call_model({program}.module(check_guards=False), {samples})"
            yield self._expectation(graph, f"call_model(Model(), {samples})")

    def _from_lower_on(self) -> Iterator[str]:
        written = list(self.sketch.trace.written) if self.result.stage == "compare" else []
        if self._reaches("lower"):
            if self._takes_integers:
                yield "input_formats, output_formats = strip_conversions(program)"
            yield "edge = lower(program)"
        if self._reaches("run") and written:
            yield "returned = returned_inputs(edge.exported_program())"
        if self._reaches("serialize"):
            wanted = self.result.stage == "serialize" or runs_the_pte(self.flow, self.result)
            yield "pte = serialize(edge)" if wanted else "pte = None"
        if not self._reaches("run"):
            return
        if self.result.stage == "serialize":
            yield f"run_pte(pte, {self._flat_samples}, calls={self._to_run['calls']})"
            return
        inputs = self._flat_samples
        if self._takes_integers:
            inputs = f"[to_integers(sample, input_formats) for sample in {inputs}]"
        yield f"actual = run(edge, pte, {inputs})"
        if written:
            yield f"actual = [in_model_order(*pair, returned, {written}) for pair in zip(actual, samples())]"
        if self._takes_integers:
            yield "actual = [to_floats(row, output_formats, expected[0]) for row in actual]"

    @property
    def _takes_integers(self) -> bool:
        return self.flow.quantized_io and any(quantized_io(self.result))


def _assembled(blocks: list[str]) -> str:
    """Imports first, each once and otherwise in their order."""
    standard: list[str] = []
    other: list[str] = []
    rest = []
    for node, text in (statement for block in blocks for statement in statements(block)):
        if imports_etsuite(node):  # its source has been copied
            continue
        if not isinstance(node, ast.Import | ast.ImportFrom):
            rest.append(text)
        else:
            (standard if re.split(r"[ .]", ast.unparse(node))[1] in sys.stdlib_module_names else other).append(text)
    imports = [
        "\n".join(dict.fromkeys(group)) for group in (sorted(standard, key=lambda t: (t[0] == "f", t)), other) if group
    ]
    return "\n\n".join(imports) + "\n\n" + "\n\n\n".join(rest) + "\n"
