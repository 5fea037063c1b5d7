"""`etsuite doctor`: the conformance test of a flow."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import typer

from etsuite.cli.common import UNCHECKED, Flows, Json, print_json, prints_to_stderr, registry
from etsuite.flow.definition import Runner, TestFlow
from etsuite.flow.registry import UsageError, describe_need, unmet_requirements
from etsuite.flow.runners import run_on
from etsuite.pipeline.job import Job
from etsuite.pipeline.probes import PROBES
from etsuite.reports.results.record import FAILING, OUT_OF_BOUNDS, Evidence, Result
from etsuite.reports.results.text import first_line, printable, verdict_at
from etsuite.workers.pool import Pool, Settings

if TYPE_CHECKING:
    from etsuite.flow.definition import Trial

_CHECKS = ("requirements", "delegates", "quantizes", "runs", "repeats", "catches corruption")
Outcome = tuple[str, str]  # "ok", "failed" or "skipped", and the detail


def doctor(flow: Flows, as_json: Json = False) -> None:
    """Check a flow: its requirements, and that it delegates, quantizes, runs, repeats and can be caught out."""
    rows = []
    with prints_to_stderr(as_json), contextlib.ExitStack() as stack:
        flows = registry().select(flow)
        faults = {chosen.name: _fault_in_requirements(chosen) for chosen in flows}
        pool = stack.enter_context(contextlib.closing(Pool([f for f in flows if not faults[f.name]], Settings())))
        for chosen in flows:
            outcomes = iter([("failed", faults[chosen.name])]) if faults[chosen.name] else _examine(pool, chosen)
            for name in _CHECKS:
                status, detail = next(outcomes, ("skipped", "it depends on a check above"))
                rows.append({"flow": chosen.name, "check": name, "status": status, "detail": detail})
                if not as_json:
                    typer.echo(printable(f"{chosen.name}  {status:<7}  {name:<18}  {detail}"))
    if as_json:
        print_json(rows)
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(1)
    if any((row["check"], row["status"]) == ("runs", "skipped") for row in rows):
        raise typer.Exit(UNCHECKED)


def _fault_in_requirements(flow: TestFlow) -> str:
    try:
        missing = unmet_requirements(flow)
    except UsageError as error:
        return str(error)
    return "" if all(requirement.to_run_only for requirement in missing) else "; ".join(map(describe_need, missing))


def _examine(pool: Pool, flow: TestFlow) -> Iterator[Outcome]:
    """One outcome for each of `_CHECKS`, until one leaves the rest nothing to work on."""
    needs = "; ".join(map(describe_need, flow.missing()))
    yield "ok", f"enough to lower, but to run it {needs}" if needs else "all are met"

    tried = []
    for case in PROBES:
        job = Job(case, flow)
        tried.append((job, result := pool.run_once(job)))
        if _took(result) and result.verdict in ("pass", "lowered") and (result.quantized_ops or not flow.quantize):
            break
    job, result = max(tried, key=lambda t: (_took(t[1]), bool(t[1].quantized_ops), t[1].verdict not in FAILING))
    if not _took(result):
        errors = [r for _, r in tried if r.verdict in FAILING]
        names = ", ".join(case.id for case in PROBES)
        yield "failed", f"it took none of {names}" + (f"; {_describe_result(errors[0])}" if errors else "")
        return
    yield "ok", f"it took {result.case}" if flow.is_delegated else f"nothing by design; it handled {result.case}"

    if not flow.quantize:
        yield "skipped", "a float flow"
    else:
        yield ("ok", f"it quantized {result.case}") if result.quantized_ops else ("failed", "it left all in float")

    if result.verdict == "lowered":
        yield "skipped", f"nothing ran: {result.message}"
    else:
        yield (
            ("ok", f"evidence: {result.evidence}") if result.verdict == "pass" else ("failed", _describe_result(result))
        )

    again = pool.run_once(job, fresh=True)
    fields = ("verdict", "pte_sha256", "max_error", "mean_error")
    if differing := [name for name in fields if getattr(again, name) != getattr(result, name)]:
        yield "failed", f"a fresh worker gave another {' and '.join(differing)}"
    else:
        yield "ok", "the same verdict, program and errors in a fresh worker"

    if result.verdict == "pass":
        corrupt = dataclasses.replace(flow, runner=_Corrupting(flow.runner))
        caught = pool.run_once(dataclasses.replace(job, flow=corrupt))
        status = "ok" if caught.verdict in OUT_OF_BOUNDS else "failed"
        yield status, f"with one output element moved, the verdict is {caught.verdict}"


def _took(result: Result) -> bool:
    return bool(result.delegated_ops or result.taken) or result.verdict == "pass"


def _describe_result(result: Result) -> str:
    return f"{result.case} gave {verdict_at(result.verdict, result.stage)}: {first_line(result.message)}"


@dataclass(frozen=True)
class _Corrupting:
    inner: Runner

    @property
    def evidence(self) -> Evidence:
        return self.inner.evidence

    def unavailable(self, trial: Trial) -> str | None:
        return self.inner.unavailable(trial)

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        outputs = run_on(self.inner, trial, samples)
        wrong = outputs[0][0] = outputs[0][0].contiguous().clone()
        # To the far end of the range, which works for integer outputs too.
        wrong.view(-1)[wrong.argmax()] = wrong.min()
        return outputs
