"""A diff against a baseline, as terminal text, Markdown and JSON."""

from etsuite.reports.baseline.diff import Diff, Row
from etsuite.reports.render.attention import update_commands
from etsuite.reports.render.layout import Table, cause_lines, cause_table, distinct, tally
from etsuite.reports.results.changes import KINDS, WORSE
from etsuite.reports.results.record import RunInfo
from etsuite.reports.results.text import count, in_a_sentence, markdown, printable

# With a backend's own tools, these are the differences between two runs that most often change a verdict.
_MAIN_SETUP = ("executorch", "torch", "torchao", "etsuite", "python", "seed", "shortcuts", "host cpu", "host machine")


def conclusion(diff: Diff) -> str:
    """Say whether anything regressed, and count the cases of each kind of change."""
    if diff.has_regressions:
        opening = "Regressed."
    elif diff.gaps:
        opening = "These runs cannot show that nothing regressed."
    else:
        opening = "Nothing regressed."
    counts = [f"{title}: {diff.count(kind):,}." for kind, title in KINDS.items() if diff.changes[kind]]
    return " ".join([opening, *diff.gaps, *counts])


def headline(diff: Diff) -> str:
    """Sum a diff up in a few words, such as "7 newly failing, 6 causes, executorch 1.6.0 to 1.5.1"."""
    parts = [f"{diff.count(kind):,} {in_a_sentence(title)}" for kind, title in WORSE.items() if diff.changes[kind]]
    if not parts:
        parts.append("No verdict on regressions" if diff.gaps else "Nothing regressed")
    if diff.causes:
        parts.append(count(len(distinct(diff.causes)), "cause"))
    suspects = {"executorch", *diff.run.info.backend_tools} - {"etsuite"}
    parts += [f"{name} {old} to {new}" for name, old, new in setup(diff).rows if name in suspects and old and new]
    return ", ".join(parts)


def setup(diff: Diff) -> Table:
    """List how the two runs differ in their packages, seed, shortcuts and host."""
    if diff.old is None:
        return Table([])
    was, now = _facts(diff.old), _facts(diff.run.info)
    rows = [[name, was.get(name, ""), now.get(name, "")] for name in was | now if was.get(name) != now.get(name)]
    return Table(["differs", "old", "new"], rows)


def main_setup(diff: Diff) -> Table:
    """List those differences of the set-up that can change a verdict."""
    names = {*_MAIN_SETUP, *diff.run.info.backend_tools}
    whole = setup(diff)
    return Table(whole.header, [row for row in whole.rows if row[0] in names])


def diff_json(diff: Diff) -> dict[str, object]:
    return {
        "regressed": diff.regressed,
        "gaps": diff.gaps,
        "setup": setup(diff).records(),
        "causes": [cause.as_dict() for cause in diff.causes],
        **{kind: _table(rows).records() for kind, rows in diff.changes.items()},
    }


def diff_text(diff: Diff, width: int, limit: int | None) -> str:
    """Lay a diff out for a terminal. Without a `limit`, it also lists the differences that seldom matter."""
    parts = []
    if diff.old is not None:
        parts.append(_setup_text(diff, width, whole=limit is None))
    if diff.causes:
        parts.append("\n".join([f"Causes: {tally(diff.causes)}", *cause_lines(diff.causes, width, limit)]))
    parts += [f"{title}\n{table.terminal(width, limit)}" for title, table in _sections(diff).items()]
    parts += update_commands(diff.judged)
    return "\n\n".join([*parts, printable(conclusion(diff))])


def diff_markdown(diff: Diff, limit: int | None) -> str:
    tables = {"Set-up": setup(diff), f"Causes: {tally(diff.causes)}": cause_table(diff.causes), **_sections(diff)}
    parts = [f"### {title}\n\n{table.markdown(limit)}" for title, table in tables.items() if table.rows]
    return "\n".join([f"## Against the baseline\n\n{markdown(conclusion(diff))}\n", *parts])


def _setup_text(diff: Diff, width: int, whole: bool) -> str:
    shown = setup(diff) if whole else main_setup(diff)
    others = len(setup(diff).rows) - len(shown.rows)
    lines = []
    if shown.rows:
        lines.append(shown.terminal(width))
    if others:
        lines.append(f"{count(others, 'other difference')} in packages and host: -v lists them.")
    return "\n".join(lines) or "Packages, seed and host are the same."


def _sections(diff: Diff) -> dict[str, Table]:
    changed = [kind for kind in KINDS if diff.changes[kind]]
    return {f"{KINDS[kind]}: {count(diff.count(kind), 'case')}": _table(diff.changes[kind]) for kind in changed}


def _table(rows: list[Row]) -> Table:
    return Table(["case", "flow", "old", "new"], [row[:4] for row in rows])


def _facts(info: RunInfo) -> dict[str, str]:
    host = {f"host {name}": value for name, value in info.host.items()}
    return {**info.packages, "seed": str(info.seed), "shortcuts": ", ".join(sorted(info.shortcuts)), **host}
