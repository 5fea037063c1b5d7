"""Smaller graphs. Whatever a removed step gave is fed to the rest as the value that it really had."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from etsuite.sketch.graph import GETITEM, Constant, Ref, Sketch, Step, Values, is_channels_last, laid_out, names_in


def without(sketch: Sketch, removed: Collection[str]) -> Sketch:
    """The sketch less these operators. What only they read becomes an output."""
    kept = _kept(sketch, removed)
    read = {name for step in kept for name in step.reads}
    gone = {step.name for step in sketch.steps} - {step.name for step in kept}
    fed = [step.name for step in sketch.steps if step.name in gone & read]
    first, varying, formats = sketch.trace.samples[0], _varying(sketch), _uses_channels_last(sketch)

    def value(run: Values, name: str) -> torch.Tensor:
        # A permuted view can look channels_last in eager, where ExecuTorch would have made a contiguous copy.
        return laid_out(run[name], formats and is_channels_last(run[name]))

    tensors = [name for name in fed if isinstance(first[name], torch.Tensor)]
    inputs = [name for name in tensors if name in varying]

    def rows(samples: list[Values], runs: list[Values]) -> list[Values]:
        return [sample | {name: value(run, name) for name in inputs} for sample, run in zip(samples, runs, strict=True)]

    return _pruned(
        Sketch(
            _substituted(kept, {name: first[name] for name in fed if name not in tensors}),
            _outputs(sketch, kept),
            sketch.constants | {name: Constant(value(first, name)) for name in tensors if name not in varying},
            rows(sketch.samples, sketch.trace.samples),
            rows(sketch.calibration, sketch.trace.calibration),
        )
    )


def bypasses(sketch: Sketch) -> Iterator[Sketch]:
    """Each with one operator skipped, for faults that need the two around it to stay connected."""
    values = sketch.tensors | sketch.trace.samples[0]
    produced = {step.name for step in sketch.steps}
    for step in sketch.operators:
        alike = [name for name in step.reads if name in produced and _form(values[name]) == _form(values[step.name])]
        if alike and any(step.name in other.reads for other in sketch.steps):
            rest = _substituted([other for other in sketch.steps if other is not step], {step.name: Ref(alike[0])})
            yield _pruned(replace(sketch, steps=rest, outputs=tuple(o for o in sketch.outputs if o != Ref(step.name))))


def fewer_outputs(sketch: Sketch) -> Iterator[Sketch]:
    for at in range(len(sketch.outputs)) if len(sketch.outputs) > 1 else ():
        yield _pruned(replace(sketch, outputs=sketch.outputs[:at] + sketch.outputs[at + 1 :]))


def fewer_samples(sketch: Sketch) -> Iterator[Sketch]:
    """A single sample has static shapes. State shows only over several calls."""
    samples, dynamic = sketch.samples, sketch.dynamic_sizes()
    if len(samples) > 1 and not sketch.trace.state:
        yield from (replace(sketch, samples=[sample]) for sample in samples[:4])
    if len(samples) > 2:
        yield from (replace(sketch, samples=[samples[0], other]) for other in samples[1 : 5 if dynamic else 2])
    if sketch.calibration:
        yield replace(sketch, calibration=[])


def _kept(sketch: Sketch, removed: Collection[str]) -> list[Step]:
    runs = sketch.trace.samples
    kept = {step.name for step in sketch.operators if step.name not in removed}
    for step in sketch.steps:
        if step.target == GETITEM and step.reads[0] in kept:
            kept.add(step.name)
    # A size that differs between samples cannot be fed in, so it is still computed.
    needed: set[str] = set()
    for step in reversed(sketch.steps):
        value = runs[0][step.name]
        if step.name in needed and isinstance(value, int | float) and any(run[step.name] != value for run in runs):
            kept.add(step.name)
        if step.name in kept:
            needed.update(step.reads)
    return [step for step in sketch.steps if step.name in kept]


def _outputs(sketch: Sketch, kept: Sequence[Step]) -> tuple[Ref, ...]:
    readers = defaultdict(set)
    for step in sketch.steps:
        for name in step.reads:
            readers[name].add(step.name)
    names, returned = {step.name for step in kept}, set(names_in(sketch.outputs))
    outputs = []
    live: set[str] = set()
    for step in reversed(kept):
        cut_off = readers[step.name] - names and not readers[step.name] & live
        if step.name in returned or (cut_off and isinstance(sketch.trace.samples[0][step.name], torch.Tensor)):
            outputs.append(Ref(step.name))
        if Ref(step.name) in outputs[-1:] or readers[step.name] & live:
            live.add(step.name)
    return tuple(reversed(outputs))


def _varying(sketch: Sketch) -> set[str]:
    """Whatever depends on an input or on state. The rest is constant, and a backend may rely on that."""
    names = {*sketch.samples[0], *sketch.trace.state}
    for step in sketch.steps:
        if names.intersection(step.reads):
            names.add(step.name)
    return names


def _uses_channels_last(sketch: Sketch) -> bool:
    arguments = pytree.tree_leaves([(step.args, step.kwargs) for step in sketch.steps])
    asked = any("torch.channels_last" in repr(argument) for argument in arguments)
    return asked or any(map(is_channels_last, sketch.tensors.values()))


def _form(value: Any) -> object:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else object()


def _substituted(steps: Sequence[Step], meanings: dict[str, Any]) -> tuple[Step, ...]:
    def fill(tree: Any) -> Any:
        return pytree.tree_map_only(Ref, lambda ref: meanings.get(ref.name, ref), tree)

    return tuple(replace(step, args=fill(step.args), kwargs=fill(step.kwargs)) for step in steps)


def _pruned(sketch: Sketch) -> Sketch:
    """Without what nothing reads. Operators stay, since they may work in place."""
    read, steps = set(names_in(sketch.outputs)), []
    for step in reversed(sketch.steps):
        if step.is_operator or step.name in read:
            steps.append(step)
            read.update(step.reads)

    def used(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name in read}

    samples, calibration = ([used(row) for row in rows] for rows in (sketch.samples, sketch.calibration))
    return Sketch(tuple(reversed(steps)), sketch.outputs, used(sketch.constants), samples, calibration)
