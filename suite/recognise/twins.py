"""The near twins of a graph. Each lacks one trigger, and is otherwise as close to the graph as can be.

If a graph fails and its twin passes, the failure takes that trigger. `catalogue.faults.TRIGGERS` has their names.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from etsuite.operator_facts import short_op
from etsuite.sketch.graph import Constant, Ref, Sketch, Step, Values, is_channels_last, laid_out, names_in

_USUAL_EPS, _OTHER_EPS = 1e-5, 2e-5
_LARGE_MEAN = 10  # times the standard deviation
_OF_TENSORS = ("channels_last", "float16", "integers", "batch", "large_mean", "fractions", "negative_index")


def twin_of(sketch: Sketch, trigger: str) -> Sketch | None:
    """Return the graph without the trigger. None if it has none, or cannot run without it."""
    twin = _REMOVERS[trigger](sketch)
    if twin is None or not twin.is_valid():
        return None
    return twin


def has_trigger(sketch: Sketch, trigger: str) -> bool:
    """Return whether the graph has the trigger, or a part that is cut out of it could. Nothing is lowered for this."""
    if trigger in _OF_TENSORS:  # any value may become the input of a part
        sketch = Sketch((), (), sketch.constants, sketch.trace.samples)
    return _REMOVERS[trigger](sketch) is not None


# How operators are connected


def _without_neighbours(sketch: Sketch) -> Sketch | None:
    return _with_fed_reads(sketch, lambda reader, source, earlier: True)


def _without_second_readers(sketch: Sketch) -> Sketch | None:
    return _with_fed_reads(sketch, lambda reader, source, earlier: earlier > 0)


def _without_repeats(sketch: Sketch) -> Sketch | None:
    return _with_fed_reads(sketch, lambda reader, source, earlier: reader.target == source.target)


def _with_fed_reads(sketch: Sketch, is_cut: Callable[[Step, Step, int], bool]) -> Sketch | None:
    """Give some reads of computed tensors an input instead, with the values that the tensor had.

    `is_cut` gets the reader, the source and how often that was read before. To be returned counts as the first read.
    """
    first = sketch.trace.samples[0]
    computed = {step.name: step for step in sketch.steps if isinstance(first[step.name], torch.Tensor)}
    reads = Counter(names_in(sketch.outputs))
    sources: dict[str, str] = {}  # by new input

    def fed(reader: Step, ref: Ref) -> Ref:
        earlier = reads[ref.name]
        reads[ref.name] += 1
        if ref.name not in computed or not is_cut(reader, computed[ref.name], earlier):
            return ref
        name = f"{ref.name}_fed{len(sources)}"
        sources[name] = ref.name
        return Ref(name)

    def rows(samples: list[Values], runs: list[Values]) -> list[Values]:
        added = [{name: laid_out(run[source], False) for name, source in sources.items()} for run in runs]
        return [sample | more for sample, more in zip(samples, added, strict=True)]

    steps = _with_refs(sketch, fed)
    if not sources:
        return None
    still_read = {*names_in(sketch.outputs), *(name for step in steps for name in step.reads)}
    loose = [Ref(name) for name in dict.fromkeys(sources.values()) if name not in still_read]
    samples, calibration = (
        rows(sketch.samples, sketch.trace.samples),
        rows(sketch.calibration, sketch.trace.calibration),
    )
    return Sketch(steps, (*sketch.outputs, *loose), sketch.constants, samples, calibration)


def _without_shared_weights(sketch: Sketch) -> Sketch | None:
    constants, reads = dict(sketch.constants), Counter[str]()

    def own(reader: Step, ref: Ref) -> Ref:
        reads[ref.name] += 1
        if ref.name not in sketch.constants or ref.name in sketch.trace.state or reads[ref.name] == 1:
            return ref
        name, shared = f"{ref.name}_copy{reads[ref.name]}", sketch.constants[ref.name]
        constants[name] = replace(shared, value=shared.value.clone())
        return Ref(name)

    steps = _with_refs(sketch, own)
    if len(constants) == len(sketch.constants):
        return None
    return replace(sketch, steps=steps, constants=constants)


def _with_refs(sketch: Sketch, change: Callable[[Step, Ref], Ref]) -> tuple[Step, ...]:
    steps = []
    for step in sketch.steps:
        args, kwargs = pytree.tree_map_only(Ref, partial(change, step), (step.args, step.kwargs))
        steps.append(replace(step, args=args, kwargs=kwargs))
    return tuple(steps)


def _without_state(sketch: Sketch) -> Sketch | None:
    return _without_writes(sketch, lambda written: written in sketch.trace.state)


def _without_written_inputs(sketch: Sketch) -> Sketch | None:
    return _without_writes(sketch, lambda written: written in sketch.samples[0])


def _without_any_writes(sketch: Sketch) -> Sketch | None:
    return _without_writes(sketch, lambda written: True)


def _without_writes(sketch: Sketch, is_chosen: Callable[[str], bool]) -> Sketch | None:
    """Make operators return a new tensor, where they wrote into one with a chosen name."""
    steps = []
    for step in sketch.steps:
        if step.is_operator and step.reads and is_chosen(step.reads[0]):
            step = replace(step, target=step.target.replace("_.", "."))
        steps.append(step)
    if tuple(steps) == sketch.steps:
        return None
    return replace(sketch, steps=tuple(steps))


# The tensors


def _without_channels_last(sketch: Sketch) -> Sketch | None:
    if not any(map(is_channels_last, sketch.tensors.values())):
        return None
    return sketch.map_tensors(lambda _, tensor: laid_out(tensor, False))


def _without_ambiguous_layouts(sketch: Sketch) -> Sketch | None:
    values = [*sketch.tensors.values(), *sketch.trace.samples[0].values()]
    if not any(torch.is_tensor(value) and is_channels_last(value) and value.is_contiguous() for value in values):
        return None
    return _without_channels_last(sketch)


def _in_float32(is_chosen: Callable[[torch.Tensor], bool], sketch: Sketch) -> Sketch | None:
    if not any(map(is_chosen, sketch.tensors.values())):
        return None
    return sketch.map_tensors(lambda _, tensor: tensor.float() if is_chosen(tensor) else tensor)


def _with_one_shape(sketch: Sketch) -> Sketch | None:
    if not sketch.dynamic_sizes():
        return None
    return replace(sketch, samples=sketch.samples[:1], calibration=[])


def _with_batch_of_one(sketch: Sketch) -> Sketch | None:
    batched = {name for name, value in sketch.samples[0].items() if getattr(value, "ndim", 0) >= 3 and len(value) > 1}
    if not batched:
        return None
    return sketch.map_tensors(lambda name, tensor: tensor[:1].clone() if name in batched else tensor)


def _with_inputs(change: Callable[[torch.Tensor], torch.Tensor], sketch: Sketch) -> Sketch | None:
    """Change the values of the float inputs."""
    first = sketch.samples[0]
    floats = {name for name, value in first.items() if torch.is_tensor(value) and value.is_floating_point()}
    if all(torch.equal(change(first[name]), first[name]) for name in floats):
        return None
    return sketch.map_tensors(lambda name, tensor: change(tensor) if name in floats else tensor)


def _centred(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() > 1 and tensor.mean().abs() > _LARGE_MEAN * tensor.std():
        return tensor - tensor.mean()
    return tensor


def _without_negative_indices(sketch: Sketch) -> Sketch | None:
    def is_negative(tensor: torch.Tensor) -> bool:
        return tensor.dtype in (torch.int32, torch.int64) and bool((tensor < 0).any())

    if not any(map(is_negative, sketch.tensors.values())):
        return None
    # -1 becomes 0, and -n becomes n - 1. So every index stays in range.
    return sketch.map_tensors(lambda _, tensor: tensor.where(tensor >= 0, ~tensor) if is_negative(tensor) else tensor)


def _with_strides_in_order(sketch: Sketch) -> Sketch | None:
    def is_transposed(tensor: torch.Tensor) -> bool:
        return not tensor.is_contiguous() and not is_channels_last(tensor)

    if not any(map(is_transposed, sketch.tensors.values())):
        return None
    return sketch.map_tensors(lambda _, tensor: tensor.contiguous() if is_transposed(tensor) else tensor)


# The arguments of operators

# It gets an operator, its arguments by name and the graph's values, and returns the arguments to change.
Change = Callable[[Step, dict[str, Any], Values], dict[str, Any]]


def _with_arguments(change: Change, sketch: Sketch) -> Sketch | None:
    """A tensor among the new arguments becomes a parameter."""
    values, constants, steps = sketch.tensors | sketch.trace.samples[0], dict(sketch.constants), []
    for step in sketch.steps:
        if step.target.startswith("aten."):
            _, name, overload = step.target.split(".")
            schema = getattr(getattr(torch.ops.aten, name), overload)._schema.arguments
            defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
            positions = [each.name for each in schema]
            given = dict(zip(positions, step.args, strict=False))
            for key, value in change(step, defaults | given | step.kwargs, values).items():
                if isinstance(value, torch.Tensor):
                    constants[f"{step.name}_{key}"] = Constant(value.detach().clone(), "parameter")
                    value = Ref(f"{step.name}_{key}")
                if key in given:
                    given[key] = value
                    step = replace(step, args=tuple(given.values()))
                else:
                    step = replace(step, kwargs=step.kwargs | {key: value})
        steps.append(step)
    if tuple(steps) == sketch.steps:
        return None
    read = {name for step in steps for name in step.reads}
    return replace(sketch, steps=tuple(steps), constants={name: constants[name] for name in constants if name in read})


def _reset(**plain: Any) -> Change:
    """Return the change that gives these arguments these values. A list gets the value in each place."""

    def change(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
        reset = {}
        for key in plain.keys() & arguments.keys():
            reset[key] = plain[key]
            if isinstance(arguments[key], list | tuple):
                reset[key] = type(arguments[key])([plain[key]] * len(arguments[key]))
        return {key: value for key, value in reset.items() if value != arguments[key]}

    return change


def _plain_bias(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
    key = {"linear": "bias", "addmm": "self"}.get(short_op(step.target))
    if not key or not isinstance(arguments[key], Ref):
        return {}
    bias, result = values[arguments[key].name], values[step.name]
    if bias.shape == result.shape[-1:]:
        return {}
    return {key: bias.expand_as(result).reshape(-1, result.shape[-1])[0]}


def _with_weights_as_parameters(sketch: Sketch) -> Sketch | None:
    def as_parameters(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
        names = {key: arguments[key].name for key in ("weight", "bias") if isinstance(arguments.get(key), Ref)}
        parameters = {name for name, constant in sketch.constants.items() if constant.kind == "parameter"}
        return {key: values[name] for key, name in names.items() if name not in parameters}

    return _with_arguments(as_parameters, sketch)


def _one_group(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
    if arguments.get("groups", 1) == 1:
        return {}
    weight = values[arguments["weight"].name]
    return {"groups": 1, "weight": weight.repeat_interleave(arguments["groups"], dim=1)}


def _start_at_zero(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
    start = arguments.get("start")
    if not isinstance(start, int) or start >= 0:
        return {}
    return {"start": 0}


def _whole_scales(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
    scales = arguments.get("scale_factors") or ()
    if all(scale == math.ceil(scale) for scale in scales):
        return {}
    return {"scale_factors": [float(math.ceil(scale)) for scale in scales]}


def _other_eps(step: Step, arguments: dict[str, Any], values: Values) -> dict[str, Any]:
    if arguments.get("eps") != _USUAL_EPS:
        return {}
    return {"eps": _OTHER_EPS}


_REMOVERS: dict[str, Callable[[Sketch], Sketch | None]] = {
    "neighbour": _without_neighbours,
    "second_reader": _without_second_readers,
    "repeat": _without_repeats,
    "shared_weight": _without_shared_weights,
    "state": _without_state,
    "written_input": _without_written_inputs,
    "in_place": _without_any_writes,
    "unusual_weight": _with_weights_as_parameters,
    "channels_last": _without_channels_last,
    "ambiguous_layout": _without_ambiguous_layouts,
    "transposed": _with_strides_in_order,
    "float16": partial(_in_float32, lambda tensor: tensor.dtype == torch.float16),
    "integers": partial(_in_float32, lambda tensor: not tensor.is_floating_point() and tensor.dtype != torch.bool),
    "dynamic": _with_one_shape,
    "batch": _with_batch_of_one,
    "large_mean": partial(_with_inputs, _centred),
    "fractions": partial(_with_inputs, torch.trunc),
    "negative_index": _without_negative_indices,
    "accumulate": partial(_with_arguments, _reset(accumulate=False)),
    "output_padding": partial(_with_arguments, _reset(output_padding=0)),
    "negative_start": partial(_with_arguments, _start_at_zero),
    "divisor": partial(_with_arguments, _reset(divisor_override=None)),
    "alpha": partial(_with_arguments, _reset(alpha=1, beta=1)),
    "ceil_mode": partial(_with_arguments, _reset(ceil_mode=False)),
    "dtype": partial(_with_arguments, _reset(dtype=None)),
    "stride": partial(_with_arguments, _reset(stride=1)),
    "broadcast_bias": partial(_with_arguments, _plain_bias),
    "groups": partial(_with_arguments, _one_group),
    "fractional_scale": partial(_with_arguments, _whole_scales),
    "default_eps": partial(_with_arguments, _other_eps),
}
