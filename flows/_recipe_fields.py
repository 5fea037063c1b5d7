"""Refuses a recipe that etsuite would run otherwise than ExecuTorch's own session does."""

import dataclasses
from typing import Any

# The session itself reads all of `lowering_recipe`, so that needs no list.
_OF_THE_RECIPE = {
    *("quantization_recipe", "lowering_recipe", "executorch_backend_config", "pipeline_stages", "strict"),
    *("source_transform_passes", "pre_trace_hooks", "aten_transform_passes"),
    # These do not change the program.
    *("name", "mode", "source_transform_in_place", "release_intermediate_artifacts", "generate_etrecord"),
}
_OF_THE_QUANTIZATION = {
    *("quantizers", "ao_quantization_configs", "calibration_inputs_fn"),
    *("pre_prepare_passes", "post_prepare_passes", "pre_convert_passes", "post_convert_passes"),
}
_TRAINS = (
    "Training changes the weights, so the case's own model would be no reference. Train first, and test the result"
)
_REASONS = {
    "is_qat": _TRAINS,
    "train_fn": _TRAINS,
    "dynamic_batch_size": "A case declares its own dynamic shapes. Leave it unset",
}
_UNKNOWN = "etsuite does not know that field. Leave it unset, or upgrade etsuite"


def require_supported(recipe: Any, quantizes: str) -> None:
    """Raise a ValueError that names the field which would be dropped. `quantizes` is what the flow declares."""
    _require_known(recipe, _OF_THE_RECIPE)
    if recipe.quantization_recipe:
        _require_known(recipe.quantization_recipe, _OF_THE_QUANTIZATION)
    kind = _kind(recipe.quantization_recipe)
    if kind != quantizes:
        raise ValueError(f"the recipe's quantization is {kind}, and its flow says {quantizes}. Give quantizes={kind!r}")

    needed = {
        "SOURCE_TRANSFORM": kind == "torchao" or getattr(recipe, "source_transform_passes", None),
        "QUANTIZE": kind == "pt2e",
    }
    listed = [stage.name for stage in recipe.pipeline_stages or ()]
    for stage, is_needed in needed.items():
        if listed and is_needed and stage not in listed:
            raise ValueError(f"the recipe has settings for {stage}, and its pipeline_stages leave that out. Add it")


def _require_known(part: Any, known: set[str]) -> None:
    defaults = {field.name: field.default for field in dataclasses.fields(part)}
    for name, value in vars(part).items():
        if name not in known and _is_set(value, defaults.get(name, dataclasses.MISSING)):
            raise ValueError(f"the recipe sets {name}, which cannot be honoured. {_REASONS.get(name, _UNKNOWN)}")


def _is_set(value: Any, default: Any) -> bool:
    if default is None or default is dataclasses.MISSING:
        return value not in (None, [], (), {})
    return bool(value != default)


def _kind(quantization: Any) -> str:
    if not quantization:
        return "float"
    if quantization.quantizers and quantization.ao_quantization_configs:
        raise ValueError(
            "the recipe sets both quantizers and ao_quantization_configs. Test each in a recipe of its own"
        )
    if quantization.quantizers:
        return "pt2e"
    if quantization.ao_quantization_configs:
        return "torchao"
    return "float"
