"""A run's tables, as files in its folder and in the terminal."""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from etsuite.reports.render.attention import alarms as alarms
from etsuite.reports.render.attention import changes as changes
from etsuite.reports.render.attention import is_known
from etsuite.reports.render.attention import new_and_known as new_and_known
from etsuite.reports.render.attention import not_checked as not_checked
from etsuite.reports.render.layout import Table, cause_table, tally
from etsuite.reports.render.terminal import summary
from etsuite.reports.results.record import FAILING, VERDICTS, Result
from etsuite.reports.results.text import (
    NOT_CHECKED,
    markdown,
    marked_verdict,
    numbers_from,
)
from etsuite.reports.results.verdicts import TAKEN
from etsuite.reports.store.folder import Run, replace_file

TITLES = {
    "verdicts": "Verdicts",
    "operators": "Operators",
    "accuracy": "Accuracy",
    "delegation": "Delegated and quantized share",
}
_ACCURACY = ["case", "flow", "verdict", "evidence", "max error", "mean error", "SNR dB", "cosine", "of bound"]
IN_FLOAT = "in float"
SUITE_FAULT = "etsuite's fault"
PARTLY_CHECKED = "partly checked"
_OUTCOMES = [
    "pass", "pass (emulator)", "pass (reference)", IN_FLOAT, "fallback", "lowered", "unsupported", "fail", "not_run",
    NOT_CHECKED, SUITE_FAULT,
]  # fmt: skip
_COUNTED = [
    *(name for verdict in VERDICTS for name in (verdict, f"{verdict} ({IN_FLOAT})")),
    NOT_CHECKED,
    *(f"{verdict} (known)" for verdict in VERDICTS),
]


def verdict_counts(run: Run) -> pd.DataFrame:
    """A row per flow. Known failures, and passes that were left in float, have columns of their own."""
    frame = pd.DataFrame(
        [(r.flow, f"{r.verdict} (known)" if is_known(r) else marked_verdict(r)) for r in run.results],
        columns=["flow", "verdict"],
    )
    counts = frame.value_counts().unstack(fill_value=0)
    counts = counts.reindex(columns=[name for name in _COUNTED if name == "pass" or name in counts], fill_value=0)
    counts.insert(0, "cases", counts.sum(axis="columns"))
    if partly := Counter(r.flow for r in run.results if r.partly_checked):
        counts[f"of all, {PARTLY_CHECKED}"] = [partly[flow] for flow in counts.index]
    evidence = Counter((r.flow, numbers_from(r)) for r in run.results if r.evidence != "none")
    counts["evidence"] = [
        ", ".join(f"{number} {kind}" for (own, kind), number in evidence.most_common() if own == flow) or "none"
        for flow in counts.index
    ]
    return counts.reset_index()


def operator_outcome(result: Result, operator: str) -> str:
    """What one result shows about one of its operators.

    A pass counts only if the backend took that very operator, and on a quantized flow only if it took it quantized.
    """
    if not result.conclusive:
        return SUITE_FAULT if result.suite_fault else marked_verdict(result)
    if result.verdict not in TAKEN:
        return "fail" if result.verdict in FAILING else result.verdict
    if operator not in result.taken:
        return "fallback"
    if result.left_in_float or operator in result.credited_in_float:
        return IN_FLOAT
    weaker = result.verdict == "pass" and result.evidence in ("emulator", "reference")
    return f"pass ({result.evidence})" if weaker else result.verdict


def operator_counts(run: Run) -> dict[str, dict[str, Counter[str]]]:
    """operator -> flow -> outcome -> how many cases."""
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in run.results:
        for operator in result.about:
            counts[operator][result.flow][operator_outcome(result, operator)] += 1
    return dict(sorted(counts.items()))


def operator_table(run: Run, in_words: Callable[[Counter[str]], str]) -> Table:
    """A row per operator and a column per flow. A cell also says how many of its cases were only partly checked."""
    flows = sorted({result.flow for result in run.results})
    partly = Counter((operator, r.flow) for r in run.results if r.partly_checked for operator in r.about)

    def cell(outcomes: Counter[str], partly_checked: int) -> str:
        return in_words(outcomes) + (f"; {partly_checked} {PARTLY_CHECKED}" if partly_checked else "")

    rows = [
        [operator, *(cell(cells[flow], partly[operator, flow]) for flow in flows)]
        for operator, cells in operator_counts(run).items()
    ]
    return Table(["operator", *flows], rows)


def outcomes_table(run: Run) -> Table:
    return operator_table(run, lambda outcomes: ", ".join(f"{n} {name}" for name in _OUTCOMES if (n := outcomes[name])))


def operator_matrix(run: Run) -> pd.DataFrame:
    return _as_frame(outcomes_table(run))


def accuracy_table(run: Run) -> Table:
    """A row per result that has a figure, the worst first: failures, then by error against its bound."""
    results = [r for r in run.results if r.evidence != "none" or r.snr_db is not None or r.metrics]
    results.sort(key=lambda r: (r.verdict not in FAILING, -(r.bound_ratio or 0), r.snr_db or 0, r.case, r.flow))
    metrics = sorted({name for result in results for name in result.metrics})
    rows = [
        (
            *(r.case, r.flow, r.verdict, r.evidence, r.max_error, r.mean_error, r.snr_db, r.cosine, r.bound_ratio),
            *(r.left_in_float or None, " ".join(r.unchecked) or None, r.runner or None),
            *map(r.metrics.get, metrics),
        )
        for r in results
    ]
    return Table([*_ACCURACY, IN_FLOAT, "not checked", "runner", *metrics], rows)


def accuracy(run: Run) -> pd.DataFrame:
    return _as_frame(accuracy_table(run))


def delegation(run: Run) -> pd.DataFrame:
    """A row per flow: how much of the lowered graphs the backend took, and how much the quantizer did."""
    columns = ["flow", "cases", "cases delegated", "ops delegated", "ops on CPU", "ops quantized", "ops in float"]
    rows = [
        (
            *(r.flow, 1, int(r.delegates > 0), sum(r.delegated_ops.values()), sum(r.cpu_ops.values())),
            *(r.quantized_ops or 0, r.float_ops or 0, int(r.quantized_ops == 0 and r.float_ops != 0)),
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


def _as_frame(table: Table) -> pd.DataFrame:
    return pd.DataFrame(table.rows, columns=table.header)


MAKERS = {"verdicts": verdict_counts, "operators": operator_matrix, "accuracy": accuracy, "delegation": delegation}
_TABLES = {"operators": outcomes_table, "accuracy": accuracy_table}  # too long to pass through pandas for nothing


def make_table(run: Run, name: str) -> Table:
    return _TABLES[name](run) if name in _TABLES else as_table(MAKERS[name](run))


def all_tables(run: Run) -> dict[str, Table]:
    return {name: make_table(run, name) for name in MAKERS}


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
    return [
        (f"## {title}\n\n" if title else "") + table.markdown(limit) for title, table in sections.items() if table.rows
    ]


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
    """With `verbose`, the tables come first, so that the summary is still what stays on the screen."""
    tables = all_tables(run) if verbose else {}
    parts = [f"{TITLES[name]}\n{t.without_empty_columns().terminal(width)}" for name, t in tables.items() if t.rows]
    return "\n\n".join([*parts, summary(run, width, verbose)])
