"""Writes the script: the reduced model, the flow's stages as far as the failing one, and a check."""

import ast
import inspect
import re
import sys
import textwrap
from dataclasses import dataclass

import torch

from etsuite.flow.definition import TestFlow
from etsuite.reduce import render
from etsuite.reduce.sketch import Sketch
from etsuite.reduce.source import statements
from etsuite.reduce.stages import flow_source, quantized_io, runs_the_pte
from etsuite.reduce.tensors import noise
from etsuite.reports.record import STAGES, Result
from etsuite.reports.text import printable

FIXED = "The failure is gone."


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
    check: str  # source, for a failure at `compare`
    timeout: float

    def __post_init__(self) -> None:
        self._last = "export" if self.result.wrong_before_lowering else self.result.stage

    def write(self, headline: str) -> Script:
        literals, sketch = render.Literals(), self.sketch
        model = [render.model_source(sketch, literals), render.samples_source("samples", sketch.samples, literals)]
        if sketch.calibration:
            model.append(render.samples_source("calibration", sketch.calibration, literals))
        shapes = render.dynamic_shapes_source(sketch)
        model.append(f"def case():\n    return Model().eval(), samples()[0], {shapes}")
        uses = "".join(model)
        head = ["import torch", "aten = torch.ops.aten"]
        head += [f"import {name}" for name in ("math", "operator") if f" = {name}." in uses]
        head += ["from math import inf, nan"] * bool(re.search(r"\b(inf|nan)\b", uses))
        head += [re.sub(r": int| -> torch.Tensor", "", inspect.getsource(noise))] * ("noise(" in uses)
        if literals.stored:
            head += ["from pathlib import Path", 'DATA = torch.load(Path(__file__).with_suffix(".pt"))']
        if self._reaches("lower"):
            # In this order: the other way round, some kernels are registered wrongly.
            head.append("from executorch.runtime import Runtime")
            head += ["import executorch.kernels.quantized"] * (self.flow.quantize or "quantized_decomposed" in uses)
        main = self._main()
        # The model's own variables are left out: they are local, and may be named like a stage.
        rest = "\n".join([*head, "Model, samples, calibration", self.check, main])
        stages, gaps = flow_source(self.flow, self.result, sketch.trace.state, rest)
        text = _assembled([*head, *model, *stages, self.check, main])
        notes = [headline, "Exits with a non-zero status while the failure is there.", *gaps]
        comment = "\n#\n".join(
            textwrap.fill(printable(note), 118, initial_indent="# ", subsequent_indent="# ") for note in notes
        )
        # Python reads an encoding from the first two lines, so other people's text stays below them.
        return Script(f"#!/usr/bin/env python3\n#\n{comment}\n\n{text}", literals.stored, gaps)

    def _reaches(self, stage: str) -> bool:
        return STAGES.index(stage) <= STAGES.index(self._last)

    def _main(self) -> str:
        flow, sketch = self.flow, self.sketch
        export = f"torch.export.export({{}}, inputs, dynamic_shapes=dynamic_shapes, strict={flow.strict})"
        head, lines = [], ["model, inputs, dynamic_shapes = case()", f"program = {export.format('model')}"]
        if self.result.verdict == "timeout":
            head.append("import faulthandler")
            lines.insert(0, f"faulthandler.dump_traceback_later({self.timeout:g}, exit=True)")
        if flow.quantize:
            body = [f"for sample in {'calibration' if sketch.calibration else 'samples'}():", "    module(*sample)"]
            if sketch.trace.state:  # not by its names, which a quantizer may change
                own = '(b, b.clone()) for name, b in module.named_buffers() if "activation_post_process" not in name'
                body = [f"state = [{own}]", *body, "for buffer, initial in state:", "    buffer.copy_(initial)"]
            head.append("@torch.no_grad()\ndef calibrate(module):\n" + textwrap.indent("\n".join(body), " " * 4))
            lines.append("quantized = quantize(program.module(check_guards=False), calibrate)")
            lines += [f"program = {export.format('quantized')}"] * self._reaches("export")
        if self.result.stage == "compare":
            lines += self._references(head)
        stripped = flow.quantized_io and any(quantized_io(self.result))
        if self._reaches("lower"):
            lines += ["to_integers, to_floats = strip_conversions(program)"] * stripped
            lines.append("edge = lower(program)")
        if self._reaches("serialize"):
            wanted = self._last == "serialize" or runs_the_pte(flow, self.result)
            lines.append("pte = serialize(edge)" if wanted else "pte = None")
        if self._reaches("run"):
            inputs = "map(to_integers, samples())" if stripped else "samples()"
            lines.append(f"actual = run(edge, pte, {inputs})")
            lines += ["actual = list(map(to_floats, actual))"] * stripped
        if self.result.stage == "compare":
            mutates = any(step.target.split(".")[1].endswith("_") for step in sketch.operators) and self._reaches("run")
            got = "got[-len(wanted) :], wanted)  # changed inputs come first" if mutates else "got, wanted)"
            lines += ["for got, wanted in zip(actual, expected):", f"    check({got}"]
        body_text = textwrap.indent("\n".join([*lines, f'print("{FIXED}")']), " " * 4)
        return "\n\n".join([*head, f"def main():\n{body_text}", 'if __name__ == "__main__":\n    main()'])

    def _references(self, head: list[str]) -> list[str]:
        head.append("@torch.no_grad()\ndef in_eager(module):")
        head[-1] += "\n    return [[deepcopy(output) for output in module(*sample)] for sample in samples()]"
        head.append("from copy import deepcopy")
        graph = "in_eager(deepcopy(program).module())" if self.sketch.trace.state else "in_eager(program.module())"
        if self.result.wrong_before_lowering:
            return [f"actual, expected = {graph}, in_eager(Model())"]
        return [f"expected = {graph}  # the quantized graph" if self.flow.quantize else "expected = in_eager(Model())"]


def _assembled(blocks: list[str]) -> str:
    """Imports first, each once and otherwise in their order."""
    standard: list[str] = []
    other: list[str] = []
    rest = []
    for node, text in (statement for block in blocks for statement in statements(block)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            rest.append(text)
        else:
            (standard if re.split(r"[ .]", ast.unparse(node))[1] in sys.stdlib_module_names else other).append(text)
    imports = [
        "\n".join(dict.fromkeys(group)) for group in (sorted(standard, key=lambda t: (t[0] == "f", t)), other) if group
    ]
    return "\n\n".join(imports) + "\n\n" + "\n\n\n".join(rest) + "\n"
