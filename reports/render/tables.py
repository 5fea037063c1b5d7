"""The tables of a run, by name: `make_table(run, "accuracy")`."""

from collections import Counter, defaultdict
from collections.abc import Callable

import pandas as pd

from etsuite.reports.render.layout import Table
from etsuite.reports.results.record import COLUMNS, FAILING, TAKEN, VERDICTS, Result
from etsuite.reports.results.text import NOT_CHECKED, cell, cell_text, marked_verdict, numbers_from
from etsuite.reports.store.folder import Run

TITLES = {
    "results": "Results",
    "verdicts": "Verdicts",
    "operators": "Operators",
    "accuracy": "Accuracy",
    "delegation": "Delegated and quantized share",
    "support": "Operator support",
}
_ACCURACY = ["case", "flow", "verdict", "evidence", "max error", "mean error", "SNR dB", "cosine", "of bound"]
_IN_FLOAT = "in float"
_SUITE_FAULT = "etsuite's fault"
_PARTLY_CHECKED = "partly checked"
_OUTCOMES = [
    "pass", "pass (emulator)", "pass (reference)", _IN_FLOAT, "fallback", "lowered", "unsupported", "fail", "not_run",
    NOT_CHECKED, _SUITE_FAULT,
]  # fmt: skip
_COUNTED = [
    *(name for verdict in VERDICTS for name in (verdict, f"{verdict} ({_IN_FLOAT})")),
    NOT_CHECKED,
    *(f"{verdict} (known)" for verdict in VERDICTS),
]


def make_table(run: Run, name: str) -> Table:
    """Return one of the tables that `TITLES` names."""
    return _MAKERS[name](run)


def _results(run: Run) -> Table:
    columns = [column for column in COLUMNS if column.in_results]
    rows = [[cell(result, column) for column in columns] for result in run.results]
    return Table([column.name for column in columns], rows)


def _verdicts(run: Run) -> Table:
    """Count each flow's verdicts. Known failures, and passes that were left in float, have columns of their own."""
    frame = pd.DataFrame(
        [(r.flow, f"{r.verdict} (known)" if r.is_known_failure else marked_verdict(r)) for r in run.results],
        columns=["flow", "verdict"],
    )
    counts = frame.value_counts().unstack(fill_value=0)
    counts = counts.reindex(columns=[name for name in _COUNTED if name == "pass" or name in counts], fill_value=0)
    counts.insert(0, "cases", counts.sum(axis="columns"))
    if partly := Counter(r.flow for r in run.results if r.partly_checked):
        counts[f"of all, {_PARTLY_CHECKED}"] = [partly[flow] for flow in counts.index]
    evidence = Counter((r.flow, numbers_from(r)) for r in run.results if r.evidence != "none")
    counts["evidence"] = [
        ", ".join(f"{number} {kind}" for (own, kind), number in evidence.most_common() if own == flow) or "none"
        for flow in counts.index
    ]
    return _as_table(counts)


def _operator_outcome(result: Result, operator: str) -> str:
    """Say what one result shows about one of its operators.

    A pass counts only if the backend took that very operator, and on a quantized flow only if it took it quantized.
    """
    if not result.conclusive:
        return _SUITE_FAULT if result.suite_fault else marked_verdict(result)
    if result.verdict not in TAKEN:
        return "fail" if result.verdict in FAILING else result.verdict
    if operator not in result.taken:
        return "fallback"
    if result.left_in_float or operator in result.credited_in_float:
        return _IN_FLOAT
    weaker = result.verdict == "pass" and result.evidence in ("emulator", "reference")
    return f"pass ({result.evidence})" if weaker else result.verdict


def _by_operator(run: Run, in_words: Callable[[Counter[str]], str]) -> Table:
    """Make a row for each operator and a column for each flow. `in_words` makes a cell of the counted outcomes."""
    outcomes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    partly_checked: Counter[tuple[str, str]] = Counter()
    for result in run.results:
        for operator in result.about:
            outcomes[operator, result.flow][_operator_outcome(result, operator)] += 1
            partly_checked[operator, result.flow] += result.partly_checked

    def summary(operator: str, flow: str) -> str:
        text = in_words(outcomes[operator, flow])
        if partly_checked[operator, flow]:
            text += f"; {partly_checked[operator, flow]} {_PARTLY_CHECKED}"
        return text

    flows = sorted({result.flow for result in run.results})
    operators = sorted({operator for operator, _ in outcomes})
    rows = [[operator, *(summary(operator, flow) for flow in flows)] for operator in operators]
    return Table(["operator", *flows], rows)


def _outcomes_in_words(outcomes: Counter[str]) -> str:
    return ", ".join(f"{outcomes[name]} {name}" for name in _OUTCOMES if outcomes[name])


def _support_in_words(outcomes: Counter[str]) -> str:
    """Say how well an operator is supported, as a backend's documentation would publish it."""
    not_checked = outcomes[NOT_CHECKED] + outcomes[_SUITE_FAULT]
    cases = outcomes.total() - outcomes["not_run"] - not_checked
    passed = sum(number for name, number in outcomes.items() if name.startswith("pass"))
    evidence = next((f" ({kind})" for kind in ("reference", "emulator") if outcomes[f"pass ({kind})"]), "")
    lowered, floats, failed = outcomes["lowered"], outcomes[_IN_FLOAT], outcomes["fail"]
    in_float = f", {floats} in float" if floats else ""
    failing = f", {failed} failing" if failed else ""
    if not cases:
        return NOT_CHECKED if not_checked else ""
    if passed:
        return f"yes{evidence}" if passed == cases else f"partial{evidence}: {passed} of {cases}{in_float}{failing}"
    if lowered:
        return "lowers" if lowered == cases else f"lowers: {lowered} of {cases}{in_float}{failing}"
    if floats:
        return "in float" if floats == cases else f"in float: {floats} of {cases}{failing}"
    return f"fails: {failed} of {cases}" if failed else "no"


def _accuracy(run: Run) -> Table:
    """Make a row for each result that has a figure, the worst first: failures, then by error against its bound."""
    results = [r for r in run.results if r.evidence != "none" or r.snr_db is not None or r.metrics]
    results.sort(key=lambda r: (r.verdict not in FAILING, -(r.bound_ratio or 0), r.snr_db or 0, r.case, r.flow))
    metrics = sorted({name for result in results for name in result.metrics})
    others = [column for column in COLUMNS if column.in_accuracy]
    rows = []
    for r in results:
        row = [r.case, r.flow, r.verdict, r.evidence, r.max_error, r.mean_error, r.snr_db, r.cosine, r.bound_ratio]
        row += [r.left_in_float or None, " ".join(r.unchecked) or None]
        row += [cell(r, column) if cell_text(r, column) else None for column in others]
        row += map(r.metrics.get, metrics)
        rows.append(row)
    return Table([*_ACCURACY, _IN_FLOAT, "not checked", *(column.name for column in others), *metrics], rows)


def _delegation(run: Run) -> Table:
    """Say for each flow how much of the lowered graphs the backend took, and how much the quantizer did."""
    results = run.results
    counts = {
        "flow": [r.flow for r in results],
        "cases": [1] * len(results),
        "cases delegated": [int(r.delegates > 0) for r in results],
        "ops delegated": [sum(r.delegated_ops.values()) for r in results],
        "ops on CPU": [sum(r.cpu_ops.values()) for r in results],
        "ops quantized": [r.quantized_ops or 0 for r in results],
        "ops in float": [r.float_ops or 0 for r in results],
        "cases left in float": [int(r.quantized_ops == 0 and r.float_ops != 0) for r in results],
    }
    sums = pd.DataFrame(counts).groupby("flow").sum()

    def share(part: str, rest: str) -> pd.Series:
        whole = sums[part] + sums[rest]
        return (100 * sums[part] / whole.where(whole > 0)).astype(float).round(1)

    sums.insert(4, "delegated %", share("ops delegated", "ops on CPU"))
    sums.insert(7, "quantized %", share("ops quantized", "ops in float"))
    if sums["quantized %"].isna().all() and not sums["cases left in float"].any():
        sums = sums.iloc[:, :5]
    return _as_table(sums)


def _as_table(by_flow: pd.DataFrame) -> Table:
    frame = by_flow.reset_index()
    cells = frame.astype(object).where(frame.notna(), None)
    return Table(list(frame.columns), cells.to_numpy().tolist())


_MAKERS: dict[str, Callable[[Run], Table]] = {
    "results": _results,
    "verdicts": _verdicts,
    "operators": lambda run: _by_operator(run, _outcomes_in_words),
    "accuracy": _accuracy,
    "delegation": _delegation,
    "support": lambda run: _by_operator(run, _support_in_words),
}
