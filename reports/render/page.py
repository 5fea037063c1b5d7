"""A run as one HTML file that works offline.

The results travel as JSON columns, and the page's script puts them on screen as text only.
"""

import base64
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jinja2
import msgspec

from etsuite.reports.baseline.diff import Diff
from etsuite.reports.catalogue.causes import Cause, causes_in
from etsuite.reports.catalogue.faults import SEVERITIES, Fault, load_catalogue
from etsuite.reports.render.attention import alarms, new_and_known
from etsuite.reports.render.diff import conclusion, headline, main_setup, setup
from etsuite.reports.render.documents import provenance, write_tables
from etsuite.reports.render.faults_text import label_of_suspects
from etsuite.reports.render.layout import distinct
from etsuite.reports.results.changes import BETTER, KINDS, LOSSES, WORSE
from etsuite.reports.results.record import COLUMNS, FAILING, VERDICTS, Culprit, Result
from etsuite.reports.results.text import (
    LOG_LINES,
    NOT_CHECKED,
    cell_text,
    clip,
    full_place,
    in_a_sentence,
    label_of_culprit,
    marked_verdict,
    printable,
    printable_lines,
    suite_fault_in_words,
    verdict_at,
)
from etsuite.reports.store.files import PAGE_FILE, replace_file
from etsuite.reports.store.folder import Run

_SCRIPTS = ("data.js", "overview.js", "cases.js", "page.js")
_MESSAGE_LENGTH = 2000
_LINES_OF_A_BLOCK = 24


def write_reports(run: Run, diff: Diff | None = None) -> None:
    """Write the tables and the page into the run's folder."""
    write_tables(run)
    replace_file(run.folder / PAGE_FILE, [render_html(run, diff).encode()])


def render_html(run: Run, diff: Diff | None = None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("etsuite.reports.render"),
        autoescape=True,
        finalize=_printable_if_text,
        keep_trailing_newline=True,
    )
    script = "\n".join(templates.get_template(name).render() for name in _SCRIPTS)
    # With no "<" left in it, nothing in the data can end its element or open a comment.
    data = msgspec.json.encode(_data(run, diff)).replace(b"<", rb"\u003c").decode()
    diff_in_words = {}
    if diff:
        diff_in_words = {show.__name__: show(diff) for show in (headline, conclusion, setup, main_setup)}
    return templates.get_template("report.html").render(
        diff_in_words,
        info=run.info,
        provenance=provenance(run),
        alarms=alarms(run),
        diff=diff,
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _printable_if_text(value: object) -> object:
    return printable(value) if type(value) is str else value


def _data(run: Run, diff: Diff | None) -> dict[str, Any]:
    results = run.results
    # Against a baseline, that alone says what is new, whatever the run was held against when it ran.
    judged = diff.judged if diff else results
    statuses = list(map(_status, judged))
    if diff:
        old = (r for r, status in zip(results, statuses, strict=True) if status == "known" and r.verdict != "not_run")
        ours = causes_in(run, diff.results("suite_fault"))
        new, known = diff.causes + ours, causes_in(run, old)
    else:
        new, known = new_and_known(run)
    new_causes = distinct(new)
    causes = new_causes + distinct(known)
    catalogue = {fault.id: fault for fault in load_catalogue().ranked()} if any(r.fault for r in results) else {}
    metrics = sorted({name for result in results for name in result.metrics})
    labelled = [column for column in COLUMNS if column.label]
    row_of = {id(result): row for row, result in enumerate(results)}
    cause_of = {id(result): index for index, parts in enumerate(causes) for part in parts for result in part.results}
    return {
        "verdicts": [*(name for verdict in VERDICTS for name in (verdict, f"{verdict} (in float)")), NOT_CHECKED],
        "failing": sorted(FAILING),
        "labelled": [[column.label, column.name] for column in labelled],
        "columns": {
            **{column.name: _column(cell_text(r, column) for r in results) for column in labelled},
            "case": _column(r.case for r in results),
            "flow": _column(r.flow for r in results),
            "verdict": _column(map(marked_verdict, results)),
            "stage": _column(r.stage for r in results),
            "evidence": _column(r.evidence for r in results),
            "runner": _column(r.runner for r in results),
            "status": _column(statuses),
            "about": _column(tuple(r.about) for r in results),
            "credited": _column(tuple(r.credited) for r in results),
            "inPart": _column(tuple(r.partly_taken) for r in results),
            "inFloat": _column(tuple(r.taken if r.left_in_float else r.credited_in_float) for r in results),
            "unchecked": _column(tuple(r.unchecked) for r in results),
            "losses": _column(map(_losses, judged)),
            "changes": _column(map(_changes, judged)),
            "unmet": _column(tuple(r.unmet) for r in results),
            "suiteFault": _column(map(suite_fault_in_words, results)),
            "culprit": _column((None if r.raised_in else r.culprit for r in results), _culprit),
            "raisedIn": _column((r.raised_in for r in results), _culprit),
            "traceback": _column((r.traceback for r in results), _traceback),
            "tags": _column(tuple(r.tags) for r in results),
            "cpuOps": _column(tuple(r.cpu_ops) for r in results),
            "eagerOps": _column(tuple(r.eager_ops) for r in results),
            "message": _column((r.message for r in results), lambda text: printable_lines(clip(text, _MESSAGE_LENGTH))),
            "log": _column((r.log for r in results), lambda text: printable_lines(text)[-LOG_LINES:]),
            "worst": _column(r.worst if r.verdict in FAILING else "" for r in results),
            "baseline": _column(verdict_at(r.baseline, r.baseline_stage) for r in judged),
            "fault": _column(r.fault and f"{r.fault}: {r.fault_title}" for r in results),
            # Cut at the case's id, the commands of a flow are all the same.
            "command": _column(_around_id(r.command, r) for r in results),
            "explain": _column(_around_id(r.explain_command, r) for r in results),
        },
        "metrics": [[printable(name), [r.metrics.get(name) for r in results]] for name in metrics],
        "numbers": {
            "cause": [cause_of.get(id(r), -1) for r in results],
            "snr": [_short(r.snr_db) for r in results],
            "ratio": [_short(r.bound_ratio) for r in results],
            "maxError": [_short(r.max_error) for r in results],
            "delegated": [sum(r.delegated_ops.values()) for r in results],
            "cpu": [sum(r.cpu_ops.values()) for r in results],
            "partlyChecked": [int(r.partly_checked) for r in results],
            "better": [int(r.has_change(*BETTER.keys() - {"fixed"})) for r in judged],
            "stretches": [r.stretches for r in results],
            "quantized": [r.quantized_ops for r in results],
            "bytes": [r.pte_bytes for r in results],
        },
        "causes": [_cause(parts, row_of, catalogue, known=at >= len(new_causes)) for at, parts in enumerate(causes)],
        "diff": diff and _diff(diff, row_of),
    }


def _around_id(command: str, result: Result) -> tuple[str, ...]:
    return tuple(command.split(result.case)) if result.case else (command,)


def _place(culprit: Culprit | None) -> str:
    return full_place(culprit.name, culprit.file, culprit.line) if culprit else ""


def _culprit(culprit: Culprit | None) -> str:
    if not culprit:
        return ""
    proof = "confirmed by an experiment" if culprit.confirmed else "unconfirmed: the fault may lie elsewhere"
    return f"{_place(culprit)} ({proof})"


def _changes(result: Result) -> tuple[str, ...]:
    return tuple(f"{KINDS.get(c.kind, c.kind)}: {c.old or 'nothing'} → {c.new}" for c in result.changes)


def _losses(result: Result) -> tuple[str, ...]:
    """Say how a result got worse without failing."""
    return tuple(dict.fromkeys(in_a_sentence(LOSSES[c.kind]) for c in result.changes if c.kind in LOSSES))


def _column(values: Iterable[Any], show: Callable[[Any], str | Sequence[str]] = lambda value: value) -> dict[str, Any]:
    """Each distinct value once, and an index per row: the page then filters values, not rows.

    `show` makes the text, or the lines, that stand for a value.
    """
    index: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    rows = list(map(index.__getitem__, values))
    shown = map(show, index)
    return {"rows": rows, "values": [printable(v) if isinstance(v, str) else [*map(printable, v)] for v in shown]}


def _traceback(text: str) -> list[str]:
    """Shorten each stack and each message of a chained error by itself, so that every error of the chain stays."""
    lines = []
    for is_stack, group in itertools.groupby(printable_lines(text), lambda line: line.startswith(" ")):
        block = list(group)
        if len(block) > _LINES_OF_A_BLOCK:
            note = f"  ... results.jsonl has the {len(block) - _LINES_OF_A_BLOCK:,} lines between ..."
            half = _LINES_OF_A_BLOCK // 2
            block = [note, *block[-_LINES_OF_A_BLOCK:]] if is_stack else [*block[:half], note, *block[-half:]]
        lines += block
    return lines


def _status(result: Result) -> str:
    if result.is_new_failure:
        return "new"
    if result.losses:
        return "lost"
    if result.verdict in FAILING:
        return "known"
    return "fixed" if result.fixed else ""


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _cause(parts: list[Cause], row_of: dict[int, int], catalogue: dict[str, Fault], known: bool) -> dict[str, Any]:
    """Describe one cause. It has several parts if a catalogued fault gives several verdicts."""
    entry = catalogue.get(parts[0].catalogued)
    return {
        "title": parts[0].sentence,
        "verdict": _each_once(part.verdict for part in parts),
        "stage": _each_once(part.stage for part in parts),
        "fault": _each_once(part.fault for part in parts),
        "known": known,
        "example": row_of[id(parts[0].example)],
        "rank": list(SEVERITIES).index(entry.severity) if entry else len(SEVERITIES),
        "facts": _catalogued_facts(entry) if entry else [],
    }


def _each_once(words: Iterable[str]) -> str:
    return printable(", ".join(dict.fromkeys(filter(None, words))))


def _catalogued_facts(fault: Fault) -> list[list[str]]:
    facts = {
        "Severity": SEVERITIES[fault.severity].lower(),
        label_of_culprit(fault.culprit).capitalize(): _place(fault.culprit),
        "Proved by this fix": fault.fix,
        label_of_suspects(fault).capitalize(): "" if fault.fix else ", ".join(fault.suspects),
        "Workaround": fault.workaround,
    }
    return [[name, printable(text)] for name, text in facts.items() if text]


def _diff(diff: Diff, row_of: dict[int, int]) -> dict[str, Any]:
    return {
        "kinds": [
            {
                "name": kind,
                "title": KINDS[kind],
                "regression": kind in WORSE,
                "changes": [
                    [row_of.get(id(row.result), -1), *map(printable, (row.case, row.flow, row.old, row.new))]
                    for row in changes
                ],
            }
            for kind, changes in diff.changes.items()
            if changes
        ],
    }
