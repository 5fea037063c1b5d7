"""A whole run, or one of its tables, as text, Markdown or JSON."""

from collections import Counter

from etsuite.reports.render import tables
from etsuite.reports.render.diff import Diff
from etsuite.reports.render.layout import Table
from etsuite.reports.results.text import NOT_CHECKED, markdown, place
from etsuite.reports.store.folder import Run

_ROW_LIMITS = (None, 1000, 300, 100, 30, 10, 3, 0)
_TEXT_ROWS = 20
_RESULT_FIELDS = [
    "case", "flow", "verdict", "stage", "expected", "evidence", "message", "known", "snr_db", "cosine", "max_error",
    "mean_error", "bound_ratio", "delegates", "quantized_ops", "pte_bytes", "seconds", "command",
    "left_in_float", "skipped", "at_fault", "runner",
]  # fmt: skip
_SUPPORT_LEGEND = """\
| Word | Meaning |
|---|---|
| yes | in every case the backend took the operator itself, and the numbers were right |
| partial | so in some cases, counted beside it; the rest were left to the CPU or in float, unsupported or failing |
| lowers | it compiled, and nothing ran it |
| in float | on a quantized flow, the backend took it only where it was not quantized |
| no | the backend took it in no case |
| fails | no case passed, and some failed |
| (reference), (emulator) | the numbers came from a reference model or an emulator, not from the device |
| partly checked | the verdict does not cover all that the case declares; the run's summary says what is left out |
| not checked here | its cases were skipped, or etsuite itself failed on them. Such cases are in no count |
"""


def support_table(run: Run) -> Table:
    """The operator support table that a backend's documentation would publish."""
    return tables.operator_table(run, _support)


def _support(outcomes: Counter[str]) -> str:
    not_checked = outcomes[NOT_CHECKED] + outcomes[tables.SUITE_FAULT]
    cases = outcomes.total() - outcomes["not_run"] - not_checked
    passed = sum(number for name, number in outcomes.items() if name.startswith("pass"))
    evidence = next((f" ({kind})" for kind in ("reference", "emulator") if outcomes[f"pass ({kind})"]), "")
    lowered, floats, failed = outcomes["lowered"], outcomes[tables.IN_FLOAT], outcomes["fail"]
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


def named_table(run: Run, name: str) -> Table:
    if name == "results":
        rows = [
            [*(getattr(r, key) for key in _RESULT_FIELDS), place(r.culprit) if r.culprit else "", " ".join(r.unchecked)]
            for r in run.results
        ]
        return Table([*_RESULT_FIELDS, "culprit", "unchecked"], rows)
    return support_table(run) if name == "support" else tables.make_table(run, name)


def provenance(run: Run) -> str:
    versions = [f"{name} {run.info.packages[name]}" for name in ("executorch", "torch") if name in run.info.packages]
    return ", ".join(filter(None, [run.info.started[:10], *versions, f"seed {run.info.seed}"]))


def render_text(run: Run, diff: Diff | None, name: str | None, width: int, verbose: bool) -> str:
    if name:
        return named_table(run, name).terminal(width) + "\n"
    parts = [diff.terminal(width, None if verbose else _TEXT_ROWS)] if diff else []
    return "\n\n".join([*parts, tables.terminal_summary(run, width, verbose)]) + "\n"


def render_markdown(run: Run, diff: Diff | None, name: str | None, max_bytes: int | None) -> str:
    """With `max_bytes`, every table loses rows from its end until the whole fits."""
    title = {"support": "Operator support", "results": "Results", **tables.TITLES}[name] if name else "etsuite report"
    opening = [f"# {title}\n", f"{markdown(provenance(run))}\n", *tables.markdown_alarms(run)]
    if name:
        sections = {"": named_table(run, name)}
    else:
        sections = tables.summary_sections(run)
        sections |= {tables.TITLES[name]: named_table(run, name) for name in ("operators", "accuracy")}

    for limit in _ROW_LIMITS:
        parts = [*opening, *([diff.markdown(limit)] if diff else []), *tables.markdown_sections(sections, limit)]
        data = "\n".join([*parts, _SUPPORT_LEGEND] if name == "support" else parts).encode()
        if max_bytes is None or len(data) <= max_bytes:
            return data.decode()
    return data[:max_bytes].rpartition(b"\n")[0].decode()


def summary_json(run: Run, diff: Diff | None = None) -> dict[str, object]:
    new, known = tables.new_and_known(run)
    return {
        "complete": run.info.complete,
        "alarms": tables.alarms(run),
        "new_failures": [cause.as_dict() for cause in new],
        "known_failures": [cause.as_dict() for cause in known],
        "lost": [{"flow": r.flow, "case": r.case, "lost": r.losses} for r in run.results if r.losses],
        "suite_faults": [
            {"flow": r.flow, "case": r.case, "error": r.suite_error} for r in run.results if r.suite_fault
        ],
        "not_checked": tables.not_checked(run).records(),
        "verdicts": named_table(run, "verdicts").records(),
        "delegation": named_table(run, "delegation").records(),
        "diff": diff.as_dict() if diff else None,
    }
