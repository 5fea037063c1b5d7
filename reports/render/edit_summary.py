"""What a run with --et-changed says about an edit, short enough for a pull request."""

from collections import Counter

from etsuite.reports.catalogue.causes import Cause, causes_in
from etsuite.reports.render.attention import alarms, gains, new_and_known, regressions
from etsuite.reports.render.layout import Table, tally
from etsuite.reports.results.record import OLD_FAULT
from etsuite.reports.results.text import count, markdown
from etsuite.reports.store.folder import Run

_ROWS = 10


def edit_summary(run: Run) -> str:
    """Return Markdown: what broke and where, what was gained, what no case reaches, and the old faults that it met."""
    new, _ = new_and_known(run)
    old = causes_in(run, [result for result in run.results if result.known == OLD_FAULT])
    sections = {
        f"What broke: {tally(new)}": _causes_table(new, run.info.edits),
        **regressions(run),
        **gains(run),
        "What no passing case runs": Table(["change"], [[change] for change in run.info.unchecked_changes]),
        f"Old faults, which the change did not cause: {tally(old)}": _old_table(old),
    }
    flows = ", ".join(sorted(run.info.plan))
    parts = [f"# {markdown(flows)}: {_outcome(run)}\n", f"{share_that_ran(run)}\n"]
    parts += [f"**{markdown(line)}**\n" for line in alarms(run) if "NO RECORDED CASE" not in line]
    parts += [f"## {title}\n\n{table.markdown(_ROWS)}" for title, table in sections.items() if table.rows]
    return "\n".join(parts)


def share_that_ran(run: Run) -> str:
    ran = sum(map(len, run.info.plan.values()))
    if not run.info.left_out:
        return f"The whole selection ran: {count(ran, 'case')}."
    selected = ran + run.info.left_out
    return f"{ran:,} of the {selected:,} selected cases ran ({ran / selected:.0%}). The time left out the others."


def _outcome(run: Run) -> str:
    if any(result.fails_run for result in run.results):
        return "something got worse"
    if run.info.unchecked_changes or not run.info.complete:
        return "nothing got worse, but not all of the change was checked"
    return "nothing got worse"


def _causes_table(causes: list[Cause], edits: list[str]) -> Table:
    rows = [
        [len(c.results), c.sentence, _likely_line(c, edits), c.example.explain_command or c.example.command]
        for c in causes
    ]
    return Table(["cases", "cause", "likely line", "to look into it"], rows)


def _likely_line(cause: Cause, edits: list[str]) -> str:
    """Return where an edited file raised, or else the edit that most of the failures come to."""
    files = {edit.rpartition(":")[0] for edit in edits}
    if cause.culprit and cause.culprit.file in files:
        return f"{cause.culprit.file}:{cause.culprit.line}"
    reached = Counter(edit for result in cause.results for edit in result.edits)
    if reached:
        return reached.most_common(1)[0][0]
    return edits[0] if len(edits) == 1 else ""


def _old_table(causes: list[Cause]) -> Table:
    return Table(["cases", "cause", "example"], [[len(c.results), c.sentence, c.example.case] for c in causes])
