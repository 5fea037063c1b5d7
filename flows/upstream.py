"""ExecuTorch's own test flows, under our oracle and isolation: `--flow upstream:NAME`, or `adapt(flow)`."""

from __future__ import annotations

import importlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from etsuite.cases.case import Subject
from etsuite.flow.definition import Limit, LogPatterns, TestFlow
from etsuite.flow.registry import UsageError, suggest
from etsuite.flow.runners import run_on
from etsuite.flows._common import NO_TELEMETRY, executorch_path, static_shapes_only
from etsuite.flows.arm import LOG_PATTERNS
from etsuite.reports.results.record import Evidence

if TYPE_CHECKING:
    from etsuite.flow.definition import Trial

_PACKAGE = "executorch.backends.test.suite.flows"
_NAME_PREFIXES = {"qualcomm": "qnn"}  # elsewhere, a flow's name starts with its module's
_IMPORT_LIMIT = 600.0


@dataclass(frozen=True)
class _Facts:
    """What the pytest process must know of a flow."""

    name: str
    backend: str
    quantize: bool
    skips: dict[str, str]  # text in a case's id -> reason
    xfails: list[str]
    no_dynamic_shapes: str  # the reason, if the flow skips them


@dataclass(frozen=True)
class _TesterRunner:
    """How a flow runs its programs shows only once its tester exists."""

    evidence: Evidence = "none"

    def unavailable(self, trial: Trial) -> str | None:
        return trial.extras["harness"].runner().unavailable(trial)

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        runner = trial.extras["harness"].runner()
        trial.note_runner(runner)
        return run_on(runner, trial, samples)


def _facts(flow: Any) -> _Facts:
    skips = {text: f"ExecuTorch's flow skips {text!r}" for text in flow.skip_patterns}
    by_parameter = getattr(flow, "param_skip_reasons", {})
    skips |= {f"{key}={value}": why for key, values in by_parameter.items() for value, why in values.items()}
    dynamic = by_parameter.get("use_dynamic_shapes", {}).get(True, "")
    return _Facts(flow.name, flow.backend, bool(flow.quantize), skips, [*getattr(flow, "xfail_patterns", ())], dynamic)


def adapt(flow: Any, *, name: str | None = None, **options: Any) -> TestFlow:
    """Ours from an `executorch.backends.test.suite.flow.TestFlow`. `options` are those of our `TestFlow`."""
    if not hasattr(flow, "tester_factory"):
        raise TypeError(f"adapt takes one of ExecuTorch's TestFlow objects, not a {type(flow).__name__}")
    return _adapt(_facts(flow), lambda: flow, name, options)


def find(name: str) -> TestFlow:
    """The provider of `upstream:NAME`. A process of its own reads the flow, since that imports its backend."""
    module = _module_of(name)
    if module == "qualcomm" and not os.environ.get("QNN_SDK_ROOT"):
        raise UsageError(f"--flow upstream:{name}: set QNN_SDK_ROOT. Without it, Qualcomm's backend downloads an SDK.")
    command = [sys.executable, "-P", "-m", __name__, module]
    try:
        reader = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | NO_TELEMETRY, timeout=_IMPORT_LIMIT
        )
    except subprocess.TimeoutExpired as error:
        raise UsageError(f"--flow upstream:{name}: {_PACKAGE}.{module} hangs when imported") from error
    if not (answer := re.search(r"^flows: (.*)", reader.stdout, re.MULTILINE)):
        cause = reader.stderr.strip().rpartition("\n")[2] or f"exit status {reader.returncode}"
        raise UsageError(f"--flow upstream:{name}: {_PACKAGE}.{module} failed to import: {cause}")
    known = {facts["name"]: _Facts(**facts) for facts in json.loads(answer[1])}
    if (facts := known.get(name.lower())) is None:
        raise UsageError(f"--flow upstream:{name}: no such flow. That backend has {', '.join(known)}.")
    return _adapt(facts, partial(_load, module, facts.name), None, {})


def _module_of(name: str) -> str:
    """Asking ExecuTorch for all its flows would import every backend, which takes half a minute."""
    folder = executorch_path(_PACKAGE.partition(".")[2].replace(".", "/"))
    modules = sorted(path.stem for path in folder.glob("[!_]*.py")) if folder else []
    prefixes = {_NAME_PREFIXES.get(module, module): module for module in modules}
    for prefix, module in prefixes.items():
        if f"{name.lower()}_".startswith(f"{prefix}_"):
            return module
    starts = f"The names of ExecuTorch's flows start with one of: {', '.join(prefixes)}."
    raise UsageError(f"--flow upstream:{name}: no such flow.{suggest(name, prefixes)} {starts}")


def _flows_in(module: str) -> dict[str, Any]:
    values = vars(importlib.import_module(f"{_PACKAGE}.{module}")).values()
    return {flow.name: flow for flow in values if hasattr(flow, "tester_factory") and not isinstance(flow, type)}


def _load(module: str, name: str) -> Any:
    return _flows_in(module)[name]


def _adapt(facts: _Facts, load: Callable[[], Any], name: str | None, options: dict[str, Any]) -> TestFlow:
    names = ["export", "lower", "serialize", *(["quantize"] if facts.quantize else [])]
    limits = [Limit("ExecuTorch's harness keeps no state between calls", lambda trial: bool(trial.mutated_buffers))]
    if facts.no_dynamic_shapes or facts.quantize:
        limits.append(static_shapes_only(facts.no_dynamic_shapes or "ExecuTorch's harness quantizes for one shape"))
    defaults: dict[str, Any] = {
        "backend": f"upstream:{facts.backend}",
        "stages": {"build": partial(_build, facts.skips)} | {stage: partial(_stage, stage, load) for stage in names},
        "adapt_inputs": partial(_adapt_inputs, load),
        "runner": _TesterRunner(),
        "limits": limits,
        "known_failures": {text: f"ExecuTorch's flow expects {text!r} to fail" for text in facts.xfails},
        "env": NO_TELEMETRY.copy,
        "log_patterns": LOG_PATTERNS if facts.backend == "arm" else LogPatterns(),
        "preload": lambda _: load(),
        "timeout": 300.0,
        "description": f"ExecuTorch's own {facts.name} flow",
    }
    return TestFlow(name or f"upstream:{facts.name}", **(defaults | options))


def _build(skips: dict[str, str], trial: Trial) -> None:
    from etsuite.flow.progress import Stop
    from etsuite.pipeline import stages

    for text, reason in skips.items():
        if text in trial.case.id:
            raise Stop("unsupported", reason)
    stages.build(trial)


def _adapt_inputs(load: Callable[[], Any], subject: Subject) -> Subject:
    from etsuite.flows._upstream_stages import adapt_inputs

    return adapt_inputs(load(), subject)


def _stage(name: str, load: Callable[[], Any], trial: Trial) -> None:
    from etsuite.flows._upstream_stages import Harness

    if "harness" not in trial.extras:
        trial.extras["harness"] = Harness(load(), trial)
    getattr(trial.extras["harness"], name)()


if __name__ == "__main__":
    print("\nflows:", json.dumps([asdict(_facts(flow)) for flow in _flows_in(sys.argv[1]).values()]))
