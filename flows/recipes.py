"""The recipes of `executorch.export` as flows: `--flow recipe:NAME`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from etsuite.flow.definition import TestFlow, Trial
from etsuite.flow.progress import Stop
from etsuite.flow.registry import UsageError, suggest
from etsuite.flows import arm, coreml, xnnpack
from etsuite.flows._common import executorch_path
from etsuite.flows._recipe_fields import require_supported
from etsuite.flows.arm.lowering import keeping_vela_files

# Only backends that etsuite can run or lower. Importing Qualcomm's would download an SDK.
_PACKAGES = {"xnnpack": "xnnpack", "arm": "arm", "coreml": "apple.coreml"}


def find(name: str) -> TestFlow:
    """The provider of `recipe:NAME`. It reads the names from ExecuTorch's source, since it must import no backend."""
    known = {found: package for package in _PACKAGES.values() for found in _names_in(package)}
    if (name := name.lower()) not in known:
        raise UsageError(f"--flow recipe:{name}: no such recipe.{suggest(name, known)} There are: {', '.join(known)}")
    kind = "pt2e" if re.search(r"int8|a16w8", name) else "float"
    kind = "torchao" if re.search(r"torchao|codebook", name) else kind
    return recipe_flow(f"recipe:{name}", partial(built_in_recipe, known[name], name), _runs_like(name), quantizes=kind)


def recipe_flow(name: str, recipe: Callable[[], Any], like: TestFlow, *, quantizes: str = "float") -> TestFlow:
    """`recipe` makes an ExportRecipe. `like` is a flow of the same backend and precision, whose runner it takes.

    `quantizes` is "pt2e" for a recipe with quantizers, and "torchao" for one that changes the module before export.
    """
    if quantizes not in ("float", "pt2e", "torchao"):
        raise ValueError(f"quantizes={quantizes!r}: choose from float, pt2e, torchao")
    steps = {"lower": partial(lower_by_recipe, recipe=recipe), "serialize": partial(serialize_by_recipe, recipe=recipe)}
    stages = {stage: own for stage, own in like.stages.items() if stage == "lower"}
    stages["build"] = partial(_build, recipe, quantizes)
    stages["export"] = partial(_export, recipe)
    if quantizes == "pt2e":
        steps["quantize"] = partial(quantize_by_recipe, recipe=recipe)
        stages["quantize"] = partial(_quantize_graph, recipe)
    elif quantizes == "torchao":
        stages["quantize"] = partial(_quantize_module, recipe)
    unused: dict[str, Any] = {"partitioner": None, "quantizer": None, "expectations": None, "factory": None}
    return dataclasses.replace(
        like,
        **unused,
        name=name,
        steps=steps,
        stages=stages,
        strict=True,
        several_methods=False,
        aliases=(),
        options=(),
        description="a recipe of executorch.export",
    )


def built_in_recipe(package: str, name: str) -> Any:
    from executorch.export import ExportRecipe, RecipeType

    importlib.import_module(f"executorch.backends.{package}.recipes")
    return ExportRecipe.get_recipe(next(m for kind in RecipeType.__subclasses__() for m in kind if m.value == name))


def quantize_by_recipe(module: Any, calibrate: Callable[[Any], None], recipe: Callable[[], Any]) -> Any:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import ComposableQuantizer

    quantization = recipe().quantization_recipe

    def after(passes: str, graph: Any) -> Any:
        for change in getattr(quantization, passes, None) or ():
            graph = change(graph)
        return graph

    prepared = prepare_pt2e(after("pre_prepare_passes", module), ComposableQuantizer(quantization.quantizers))
    calibrate(prepared := after("post_prepare_passes", prepared))
    return after("post_convert_passes", convert_pt2e(after("pre_convert_passes", prepared)))


def lower_by_recipe(program: Any, workdir: Path, recipe: Callable[[], Any]) -> Any:
    """With ExecuTorch's own session, as far as the edge program."""
    from executorch.export import ExportSession, StageType

    made = copy.copy(recipe())
    for change in made.aten_transform_passes or ():
        program = change("forward", program)
    lowering = made.lowering_recipe
    usual = [StageType.TO_EDGE_TRANSFORM_AND_LOWER]
    if getattr(lowering, "edge_manager_transform_passes", None):
        usual.append(StageType.EDGE_PROGRAM_MANAGER_TRANSFORM)
    done_elsewhere = ("SOURCE_TRANSFORM", "QUANTIZE", "TORCH_EXPORT", "TO_EXECUTORCH")
    made.pipeline_stages = [stage for stage in made.pipeline_stages or usual if stage.name not in done_elsewhere]
    session = ExportSession(model=program, export_recipe=made)
    partitioners = getattr(lowering, "partitioners", None) or ()
    if isinstance(partitioners, dict):  # by method
        partitioners = partitioners.get("forward", ())
    with contextlib.ExitStack() as stack:
        for partitioner in partitioners:
            stack.enter_context(keeping_vela_files(partitioner, workdir))
        session.export()
    return session.get_stage_artifacts()[made.pipeline_stages[-1]].data


def serialize_by_recipe(edge: Any, recipe: Callable[[], Any]) -> Any:
    return edge.to_executorch(recipe().executorch_backend_config)


def _build(recipe: Callable[[], Any], quantizes: str, trial: Trial) -> None:
    from etsuite.pipeline.stages import build

    require_supported(recipe(), quantizes)
    build(trial)


def _export(recipe: Callable[[], Any], trial: Trial) -> None:
    from etsuite.pipeline.stages import export_module

    made = recipe()
    if trial.quantized_module is None:
        trial.program = _float_program(made, trial, made.strict)
    else:
        trial.program = export_module(trial, trial.quantized_module, made.strict)


def _quantize_module(recipe: Callable[[], Any], trial: Trial) -> None:
    trial.quantized_module = _module_to_trace(recipe(), trial)


def _quantize_graph(recipe: Callable[[], Any], trial: Trial) -> None:
    from etsuite.pipeline.stages import calibrate

    made = recipe()
    if inputs := getattr(made.quantization_recipe, "calibration_inputs_fn", None):
        calibration = [tuple(sample) for sample in inputs()]
        if not calibration:
            raise ValueError("the recipe's calibration_inputs_fn gives no inputs")
        trial.subject = dataclasses.replace(trial.subject, calibration=calibration)
    # The session's capture for a quantizer is always strict.
    module = _float_program(made, trial, strict=True).module(check_guards=False)
    trial.quantized_module = trial.flow.call_step("quantize", module=module, calibrate=partial(calibrate, trial))


def _module_to_trace(recipe: Any, trial: Trial) -> Any:
    """Return the case's module, or a copy of it after the recipe's source transforms and hooks."""
    import torch
    from executorch.export.stages import PipelineArtifact, SourceTransformStage

    module = trial.subject.module
    passes = getattr(recipe, "source_transform_passes", None) or ()
    hooks = getattr(recipe, "pre_trace_hooks", None) or ()
    if passes or hooks:
        module = copy.deepcopy(module)
    for change in passes:
        module = change(module)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"one of the recipe's source_transform_passes returns a {type(module).__name__}")
    stage = SourceTransformStage(recipe.quantization_recipe)  # it works on a copy
    stage.run(PipelineArtifact({"forward": module}, {}))
    module = stage.get_artifacts().data["forward"]
    with torch.no_grad():
        for hook in hooks:
            hook("forward", module)
    return module


def _float_program(recipe: Any, trial: Trial, strict: bool) -> Any:
    """Export the model as the recipe prepares it, and check that it still is the model."""
    from etsuite.oracle.reference import Reference
    from etsuite.pipeline.faithfulness import export_difference
    from etsuite.pipeline.stages import export_module

    program, known = export_module(trial, _module_to_trace(recipe, trial), strict), trial.reference
    if difference := export_difference(Reference(program, known.samples, known.native, known.written_inputs)):
        raise Stop("mismatch", f"the graph that the recipe traces is not the model: {difference}", at_fault="export")
    return program


def _names_in(package: str) -> list[str]:
    folder = executorch_path(f"backends/{package.replace('.', '/')}/recipes")
    texts = [path.read_text(encoding="utf-8") for path in folder.glob("*_recipe_types.py")] if folder else []
    return [name for text in texts for name in re.findall(r'(?m)^    [A-Z]\w+ = \(?\s*"(\w+)"', text)]


def _runs_like(name: str) -> TestFlow:
    if name.startswith("xnnpack"):
        return xnnpack.FLOWS[0]
    if name.startswith("coreml"):
        return coreml.coreml_flow("coreml", target="iOS17", precision="float32" if "fp32" in name else "float16")
    flows = {flow.name: flow for flow in arm.FLOWS}
    # A simulator's settings fit the built-in flow's target, and not the recipe's. So Ethos-U runs as U65 does.
    target = "arm_ethos_u65" if "ethos" in name else re.sub(r"(int8|a16w8)$", "int", name)
    return flows[target]
