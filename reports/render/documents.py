"""A whole run, or one of its tables, as Markdown or JSON, and the tables that a run's folder holds."""

from etsuite.reports.baseline.diff import Diff
from etsuite.reports.render.attention import alarms, changes, new_and_known, not_checked
from etsuite.reports.render.diff import diff_json, diff_markdown
from etsuite.reports.render.edit_summary import edit_summary
from etsuite.reports.render.layout import Table, cause_table, tally
from etsuite.reports.render.tables import TITLES, make_table
from etsuite.reports.results.text import markdown
from etsuite.reports.store.files import EDIT_SUMMARY, STORED_TABLES, replace_file
from etsuite.reports.store.folder import Run

_ROW_LIMITS = (None, 1000, 300, 100, 30, 10, 3, 0)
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


def provenance(run: Run) -> str:
    versions = [f"{name} {run.info.packages[name]}" for name in ("executorch", "torch") if name in run.info.packages]
    return ", ".join(filter(None, [run.info.started[:10], *versions, f"seed {run.info.seed}"]))


def write_tables(run: Run) -> None:
    """Write summary.md, and each table as Markdown and CSV, into the run's folder."""
    files = {"summary.md": "\n".join(_markdown_alarms(run) + _markdown_sections(_summary_sections(run)))}
    if run.info.edits:
        files[EDIT_SUMMARY] = edit_summary(run)
    for name in STORED_TABLES:
        table = make_table(run, name)
        files[f"{name}.md"] = f"## {TITLES[name]}\n\n{table.markdown()}"
        files[f"{name}.csv"] = table.csv()
    for name, text in files.items():
        replace_file(run.folder / name, [text.encode()])


def render_markdown(run: Run, diff: Diff | None, name: str | None, max_bytes: int | None) -> str:
    """Return the whole report, or the table of this name. Every table loses its last rows until `max_bytes` is met."""
    if name:
        title, sections = TITLES[name], {"": make_table(run, name)}
    else:
        title, sections = "etsuite report", _summary_sections(run) | _titled(run, "operators", "accuracy")
    opening = [f"# {title}\n", f"{markdown(provenance(run))}\n", *_markdown_alarms(run)]

    for limit in _ROW_LIMITS:
        parts = list(opening)
        if diff:
            parts.append(diff_markdown(diff, limit))
        parts += _markdown_sections(sections, limit)
        if name == "support":
            parts.append(_SUPPORT_LEGEND)
        data = "\n".join(parts).encode()
        if max_bytes is None or len(data) <= max_bytes:
            return data.decode()
    return data[:max_bytes].rpartition(b"\n")[0].decode()


def summary_json(run: Run, diff: Diff | None = None) -> dict[str, object]:
    new, known = new_and_known(run)
    return {
        "complete": run.info.complete,
        "alarms": alarms(run),
        "new_failures": [cause.as_dict() for cause in new],
        "known_failures": [cause.as_dict() for cause in known],
        "lost": [{"flow": r.flow, "case": r.case, "lost": r.losses} for r in run.results if r.losses],
        "suite_faults": [
            {"flow": r.flow, "case": r.case, "error": r.suite_error} for r in run.results if r.suite_fault
        ],
        "not_checked": not_checked(run).records(),
        "verdicts": make_table(run, "verdicts").records(),
        "delegation": make_table(run, "delegation").records(),
        "diff": diff_json(diff) if diff else None,
    }


def _summary_sections(run: Run) -> dict[str, Table]:
    """Return the causes, the changes and the tables with a row for each flow, by heading."""
    new, known = new_and_known(run)
    return {
        f"New failures: {tally(new)}": cause_table(new),
        **changes(run),
        f"Known failures: {tally(known)}": cause_table(known),
        **_titled(run, "verdicts", "delegation"),
    }


def _titled(run: Run, *names: str) -> dict[str, Table]:
    return {TITLES[name]: make_table(run, name) for name in names}


def _markdown_alarms(run: Run) -> list[str]:
    return [f"**{markdown(line)}**\n" for line in alarms(run)]


def _markdown_sections(sections: dict[str, Table], limit: int | None = None) -> list[str]:
    parts = []
    for title, table in sections.items():
        heading = f"## {title}\n\n" if title else ""
        if table.rows:
            parts.append(heading + table.markdown(limit))
    return parts
