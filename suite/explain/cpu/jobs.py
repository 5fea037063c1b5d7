"""Why each operator stayed on the CPU. This side prepares the job and prints the answer, and imports no torch."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from etsuite.flow.definition import Stage
from etsuite.pipeline.job import Job

if TYPE_CHECKING:
    from etsuite.flow.definition import Trial

_ATTACHMENT = "cpu.left"
_MAX_REASONS, _MAX_OPS, _MAX_MODULES = 12, 8, 2


class LeftOnCpu(msgspec.Struct, frozen=True, kw_only=True):
    """One node of the lowered program that no delegate holds."""

    op: str
    module: str  # the innermost that calls it; empty for the model's own forward
    reason: str
    node: str
    stated: bool  # the reason has the partitioner's own words. Otherwise it says only what etsuite saw


def with_reasons(job: Job) -> Job:
    """The same job, with its `lower` stage watched. Give the listener's attachments to `left_on_cpu` afterwards."""
    stages = tuple((name, partial(_lower, stage) if name == "lower" else stage) for name, stage in job.stages)
    return dataclasses.replace(job, stages=stages)


def left_on_cpu(attachments: Mapping[str, Any]) -> list[LeftOnCpu]:
    """In the order of the graph. It is empty too if the job ended before the program was lowered."""
    return list(attachments.get(_ATTACHMENT, ()))


def _lower(own: Stage | None, trial: Trial) -> None:
    from etsuite.explain.cpu.reasons import Reasons, not_rewritten
    from etsuite.pipeline.execute import stage_of

    reasons = Reasons()
    with reasons.listening():
        (own or stage_of(trial, "lower"))(trial)
    lowering = trial.require_lowering()
    if lowering.split:
        found = list(map(not_rewritten, lowering.split.left))
    else:
        found = [fields for program in lowering.methods.values() for fields in reasons.for_program(program)]
    trial.attach(_ATTACHMENT, [LeftOnCpu(**fields) for fields in found])


def render(left: Sequence[LeftOnCpu]) -> str:
    """Each reason once, the most frequent first, with its operators and their modules."""
    if not left:
        return ""
    modules: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for entry in left:
        modules[entry.reason][entry.op].append(_module_label(entry.module))
    lines = [f"Left on the CPU: {len(left)} operator{'s' if len(left) > 1 else ''}."]
    for reason, _ in Counter(entry.reason for entry in left).most_common(_MAX_REASONS):
        ops = sorted(modules[reason].items(), key=lambda item: -len(item[1]))
        lines += [f"  {reason}", *(f"    {_describe(op, names)}" for op, names in ops[:_MAX_OPS])]
        if len(ops) > _MAX_OPS:
            lines.append(f"    and {len(ops) - _MAX_OPS} more kinds of operator, which --json lists")
    if len(modules) > _MAX_REASONS:
        lines.append(f"  and {len(modules) - _MAX_REASONS} more reasons, which --json lists")
    return "\n".join(lines)


def _module_label(path: str) -> str:
    """The children of a Sequential have only numbers, and "in 2" would not read as a module."""
    return f"(model).{path}" if path.isdigit() else path or "(model)"


def _describe(op: str, modules: list[str]) -> str:
    names = list(dict.fromkeys(modules))
    if len(names) > _MAX_MODULES:  # the same place in each block of a model is shown once, as `layer.*.norm`
        patterns = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names}
        uses = Counter(patterns.values())
        names = list(dict.fromkeys(pattern if uses[pattern] > 1 else name for name, pattern in patterns.items()))
    times = f" x{len(modules)}" if len(modules) > 1 else ""
    more = f" and {len(names) - _MAX_MODULES} more" if len(names) > _MAX_MODULES else ""
    return f"{op}{times} in {', '.join(names[:_MAX_MODULES])}{more}"
