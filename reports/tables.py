"""A run's tables, as files in its folder and as the summary that ends it in the terminal."""

from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd

from .causes import Cause, group_causes
from .layout import Table, cause_lines, cause_table, tally
from .record import FAILING, VERDICTS, Result
from .store import Run, replace_file
from .text import clip, count, markdown, printable, verdict_at

TITLES = {
    "verdicts": "Verdicts",
    "operators": "Operators",
    "accuracy": "Accuracy",
    "delegation": "Delegated and quantized share",
}
_FULL_ROWS = 40  # a table up to this long is printed whole
_WORST_ROWS = 10
_CAUSES = 20
_REDUCE_HINT = "For a short script of a built-in case: etsuite reduce CASE --flow NAME"
_TERMINAL_ACCURACY = ["case", "flow", "verdict", "evidence", "max error", "mean error", "SNR dB", "cosine", "of bound"]
_OUTCOMES = ["pass", "pass (emulator)", "pass (reference)", "fallback", "lowered", "unsupported", "fail", "not_run"]


def verdict_counts(run: Run) -> pd.DataFrame:
    """A row per flow. A failing verdict has a column for new failures and another for known ones."""
    frame = pd.DataFrame(
        [(r.flow, r.verdict + (" (known)" if r.expected and r.verdict in FAILING else "")) for r in run.results],
        columns=["flow", "verdict"],
    )
    counts = frame.value_counts().unstack(fill_value=0)
    order = [*VERDICTS, *(f"{verdict} (known)" for verdict in VERDICTS)]
    counts = counts.reindex(columns=[name for name in order if name == "pass" or name in counts], fill_value=0)
    counts.insert(0, "cases", counts.sum(axis="columns"))
    evidence = Counter((r.flow, r.evidence) for r in run.results if r.evidence != "none")
    counts["evidence"] = [
        ", ".join(f"{number} {kind}" for (own, kind), number in evidence.most_common() if own == flow) or "none"
        for flow in counts.index
    ]
    return counts.reset_index()


def operator_outcome(result: Result, operator: str) -> str:
    """What one result shows about one of its operators. A pass counts only if the backend took that very operator."""
    if result.verdict == "pass":
        if operator not in result.credited:
            return "fallback"
        return f"pass ({result.evidence})" if result.evidence in ("emulator", "reference") else "pass"
    return "fail" if result.verdict in FAILING and result.verdict != "not_run" else result.verdict


def operator_counts(run: Run) -> dict[str, dict[str, Counter[str]]]:
    """operator -> flow -> outcome -> how many cases."""
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in run.results:
        for operator in result.about:
            counts[operator][result.flow][operator_outcome(result, operator)] += 1
    return dict(sorted(counts.items()))


def operator_matrix(run: Run) -> pd.DataFrame:
    flows = sorted({result.flow for result in run.results})
    rows = [
        [operator, *(", ".join(f"{n} {name}" for name in _OUTCOMES if (n := cells[flow][name])) for flow in flows)]
        for operator, cells in operator_counts(run).items()
    ]
    return pd.DataFrame(rows, columns=["operator", *flows])


def accuracy(run: Run) -> pd.DataFrame:
    """A row per result that has a figure, the worst first: failures, then by error against its bound."""
    results = [r for r in run.results if r.evidence != "none" or r.snr_db is not None or r.metrics]
    results.sort(key=lambda r: (r.verdict not in FAILING, -(r.bound_ratio or 0), r.snr_db or 0, r.case, r.flow))
    figures = pd.DataFrame(
        [
            (r.case, r.flow, r.verdict, r.evidence, r.max_error, r.mean_error, r.snr_db, r.cosine, r.bound_ratio)
            for r in results
        ],
        columns=_TERMINAL_ACCURACY,
    )
    metrics = pd.DataFrame([result.metrics for result in results]).sort_index(axis="columns")
    return pd.concat([figures, metrics], axis="columns")


def delegation(run: Run) -> pd.DataFrame:
    """A row per flow: how much of the lowered graphs the backend took, and how much the quantizer did."""
    columns = ["flow", "cases", "cases delegated", "ops delegated", "ops on CPU", "ops quantized", "ops in float"]
    rows = [
        (
            *(r.flow, 1, int(r.delegates > 0), sum(r.delegated_ops.values()), sum(r.cpu_ops.values())),
            *(r.quantized_ops or 0, r.float_ops or 0, int(r.quantized_ops == 0)),
        )
        for r in run.results
    ]
    sums = pd.DataFrame(rows, columns=[*columns, "cases left in float"]).groupby("flow").sum()

    def share(part: str, rest: str) -> pd.Series:
        whole = sums[part] + sums[rest]
        return (100 * sums[part] / whole.where(whole > 0)).astype(float).round(1)

    sums.insert(4, "delegated %", share("ops delegated", "ops on CPU"))
    sums.insert(7, "quantized %", share("ops quantized", "ops in float"))
    if sums["quantized %"].isna().all() and not sums["cases left in float"].any():
        sums = sums.iloc[:, :5]
    return sums.reset_index()


def as_table(frame: pd.DataFrame) -> Table:
    cells = frame.astype(object).where(frame.notna(), None)
    return Table(list(frame.columns), cells.to_numpy().tolist())


MAKERS = {"verdicts": verdict_counts, "operators": operator_matrix, "accuracy": accuracy, "delegation": delegation}


def all_tables(run: Run) -> dict[str, Table]:
    return {name: as_table(make(run)) for name, make in MAKERS.items()}


def new_and_known(run: Run) -> tuple[list[Cause], list[Cause]]:
    failures = [r for r in run.results if r.verdict in FAILING and r.verdict != "not_run"]
    new, known = ([r for r in failures if r.expected is expected] for expected in (False, True))
    return group_causes(new, run.results), group_causes(known, run.results)


def alarms(run: Run) -> list[str]:
    """What a reader must not miss, even where nothing failed."""
    flows = {r.flow for r in run.results if r.verdict != "not_run"}
    # A backend that rewrites operators has no delegate, and passes only where it rewrote one.
    acted = {r.flow for r in run.results if r.delegates or r.credited or r.verdict == "pass"}
    idle = flows - acted - set(run.info.non_delegating)
    lines = [f"{flow} DELEGATED NOTHING in this run: no result here tests its backend" for flow in sorted(idle)]
    if not run.info.complete:
        unreached = sum(result.verdict == "not_run" for result in run.results)
        lines.append(f"The run is INCOMPLETE: {unreached:,} of {count(len(run.results), 'case')} not run")
    return lines


def changes(run: Run) -> dict[str, Table]:
    """Results that need a look though they are no new failures, by heading."""
    kinds = {
        "Lost delegation": [r for r in run.results if r.lost_delegation],
        "Fixed since the baseline (etsuite expect records them)": [r for r in run.results if r.fixed],
        "Faults of etsuite's shortcuts (run with --et-stock)": [r for r in run.results if r.suite_fault],
    }
    return {
        f"{title}: {count(len(results), 'case')}": Table(
            ["case", "flow", "baseline", "now"],
            [[r.case, r.flow, r.baseline, verdict_at(r.verdict, r.stage * (r.verdict in FAILING))] for r in results],
        )
        for title, results in kinds.items()
        if results
    }


def summary_sections(run: Run) -> dict[str, Table]:
    """Causes, changes and the per-flow tables, by heading."""
    new, known = new_and_known(run)
    return {
        f"New failures: {tally(new)}": cause_table(new),
        **changes(run),
        f"Known failures: {tally(known)}": cause_table(known),
        TITLES["verdicts"]: as_table(verdict_counts(run)),
        TITLES["delegation"]: as_table(delegation(run)),
    }


def markdown_alarms(run: Run) -> list[str]:
    return [f"**{markdown(line)}**\n" for line in alarms(run)]


def markdown_sections(sections: dict[str, Table], limit: int | None = None) -> list[str]:
    return [(title and f"## {title}\n\n") + table.markdown(limit) for title, table in sections.items() if table.rows]


def write_tables(run: Run) -> list[Path]:
    """Write summary.md, and each table as Markdown and CSV, into the run's folder."""
    files = {"summary.md": "\n".join(markdown_alarms(run) + markdown_sections(summary_sections(run)))}
    for name, table in all_tables(run).items():
        files[f"{name}.md"] = f"## {TITLES[name]}\n\n{table.markdown()}"
        files[f"{name}.csv"] = table.csv()
    for name, text in files.items():
        replace_file(run.folder / name, [text.encode()])
    return [run.folder / name for name in files]


def terminal_summary(run: Run, width: int, verbose: bool = False) -> str:
    new, known = new_and_known(run)
    few, many = (None, None) if verbose else (_WORST_ROWS, _CAUSES)
    parts = []
    if new:
        parts.append("\n".join([f"New failures: {tally(new)}", *cause_lines(new, width, many), _REDUCE_HINT]))
    if known:
        parts.append("\n".join([f"Known failures: {tally(known)}", *cause_lines(known, width, few, brief=True)]))
    parts += [f"{title}\n{table.terminal(width, many)}" for title, table in changes(run).items()]

    for name, table in all_tables(run).items():
        if not table.rows:
            continue
        title, keys = TITLES[name], 1
        if name == "accuracy":
            table = _compact(table)
            keys += "flow" in table.header
        if name in ("operators", "accuracy") and len(table.rows) > _FULL_ROWS and not verbose:
            title += f": the worst {_WORST_ROWS} of {len(table.rows):,} rows; all are in {name}.md and {name}.csv"
            table = (_worst_operators(run, table) if name == "operators" else table).head(_WORST_ROWS)
        parts.append(f"{title}\n{table.terminal(width, keys=keys)}")

    parts += [printable(f"!!! {clip(line, 400)} !!!") for line in alarms(run)]
    return "\n\n".join(parts)


def _compact(table: Table) -> Table:
    """The accuracy table without empty columns, and without the flow where there is only one."""
    values = [set(column) for column in zip(*table.rows, strict=True)]
    kept = [i for i, name in enumerate(table.header) if values[i] != {None} and (name != "flow" or len(values[i]) > 1)]
    return Table([table.header[i] for i in kept], [[row[i] for i in kept] for row in table.rows])


def _worst_operators(run: Run, table: Table) -> Table:
    totals = {operator: sum(cells.values(), Counter[str]()) for operator, cells in operator_counts(run).items()}

    def badness(operator: str) -> tuple[int, int]:
        return -totals[operator]["fail"], -totals[operator]["fallback"] - totals[operator]["unsupported"]

    return Table(table.header, sorted(table.rows, key=lambda row: badness(row[0])))
