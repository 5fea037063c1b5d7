"""The summary that ends a run in the terminal. A green one is short, and a red one leads with its causes."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator

from etsuite.reports.catalogue.causes import Cause
from etsuite.reports.render.attention import (
    alarms,
    changes,
    gains,
    new_and_known,
    not_checked,
    regressions,
    update_commands,
)
from etsuite.reports.render.layout import ROWS, Table, cause_lines, tally, wrapped
from etsuite.reports.render.tables import TITLES, make_table
from etsuite.reports.results.record import FAILING, VERDICTS, Result
from etsuite.reports.results.text import clip, count, marked_verdict, numbers_from, printable, some
from etsuite.reports.store.files import STORED_TABLES
from etsuite.reports.store.folder import Run

_FEW = 6  # a run with up to this many results shows the figures of each


def terminal_summary(run: Run, width: int, verbose: bool = False) -> str:
    """Sum a run up. With `verbose`, its tables come first, so that the summary is still what stays on the screen."""
    parts = _all_tables(run, width) if verbose else []
    limit = None if verbose else ROWS
    new, known = new_and_known(run)
    if new:
        parts.append("\n".join([f"New failures: {tally(new)}", *cause_lines(new, width, limit)]))
        parts += _unrecorded(run, width)
    if known and verbose:
        parts.append("\n".join([f"Known failures: {tally(known)}", *cause_lines(known, width, brief=True)]))
    sections = changes(run) if verbose else regressions(run)
    parts += [f"{title}\n{table.terminal(width, limit)}" for title, table in sections.items()]
    parts += update_commands(run.results)
    if not verbose:
        parts += [table.terminal(width) for table in (_figures(run), _flows(run)) if table.rows]
        parts.append("\n".join(line for note in _notes(run, known, width) for line in wrapped(note, width)))
    return "\n\n".join(parts + [printable(f"!!! {clip(line, 400)} !!!") for line in alarms(run)])


def _all_tables(run: Run, width: int) -> list[str]:
    tables = {TITLES[name]: make_table(run, name).without_empty_columns() for name in STORED_TABLES}
    return [f"{title}\n{table.terminal(width)}" for title, table in tables.items() if table.rows]


def _notes(run: Run, known: list[Cause], width: int) -> Iterator[str]:
    """A sentence in the place of each table that only -v prints."""
    if known:
        yield f"Known failures: {tally(known)}. `etsuite faults` ranks them."
    for title, table in gains(run).items():
        yield f"{title}: {some(dict.fromkeys(row[0] for row in table.rows), 2)}"
    if gaps := not_checked(run).rows:
        commonest, cases = clip(gaps[0][0], 2 * width - 60), sum(row[2] for row in gaps)
        yield f"Not checked here, in {count(cases, 'case')}. Most often: {commonest}"
    yield "-v prints every table."


def _unrecorded(run: Run, width: int) -> list[str]:
    results = [result for result in run.results if result.unrecorded]
    if not results:
        return []
    flows = some(sorted({result.flow for result in results}))
    sentence = (
        f"Outside what is recorded: {count(len(results), 'case')} on {flows}. No baseline says what they did before, "
        "so their faults may be old. To record this run, and hold later ones against it with --et-baseline:"
    )
    command = shlex.join(["etsuite", "expect", str(run.folder), "--out", "expected.toml"])
    return ["\n".join([*wrapped(sentence, width), f"    {printable(command)}"])]


def _flows(run: Run) -> Table:
    by_flow = defaultdict(list)
    for result in run.results:
        by_flow[result.flow].append(result)
    return Table(
        ["flow", "verdicts", "ops delegated", "numbers from"],
        [[flow, _verdicts(own), _delegated(own), _evidence(own)] for flow, own in sorted(by_flow.items())],
    )


def _verdicts(results: list[Result]) -> str:
    order = {verdict: at for at, verdict in enumerate(VERDICTS)}
    ordered = sorted(
        results, key=lambda result: (result.is_known_failure, order[result.verdict], marked_verdict(result))
    )
    counts = Counter("known to fail" if result.is_known_failure else marked_verdict(result) for result in ordered)
    return ", ".join(f"{number:,} {words}" for words, number in counts.items())


def _delegated(results: list[Result]) -> str:
    taken = sum(sum(result.delegated_ops.values()) for result in results)
    left = sum(sum(result.cpu_ops.values()) for result in results)
    return f"{100 * taken // (taken + left)}%" if taken + left else ""


def _evidence(results: list[Result]) -> str:
    sources = {numbers_from(result) for result in results if result.evidence != "none"}
    return ", ".join(sorted(sources)) or "nothing ran"


def _figures(run: Run) -> Table:
    """What all of the results have in common, such as their flow, takes no column."""
    if len(run.results) > _FEW:
        return Table([])
    results = sorted((r for r in run.results if r.snr_db is not None or r.metrics), key=lambda r: (r.case, r.flow))
    keys = [key for key in ("case", "flow") if len({getattr(result, key) for result in run.results}) > 1] or ["case"]
    metrics = sorted({name for result in results for name in result.metrics})
    rows = [
        [
            *(getattr(result, key) for key in keys),
            marked_verdict(result) if result.verdict in FAILING or result.left_in_float else None,
            result.snr_db,
            *map(result.metrics.get, metrics),
        ]
        for result in results
    ]
    header = [*keys, "verdict", "SNR dB", *(name.replace("_", " ") for name in metrics)]
    return Table(header, rows).without_empty_columns()
