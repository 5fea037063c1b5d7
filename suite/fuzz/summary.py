"""What a fuzzing run found: for the terminal, as summary.md and as findings.json."""

import shlex
from pathlib import Path

from etsuite.fuzz.state import FINDINGS_FILE, Cause, State
from etsuite.reports.render.layout import Table, wrapped
from etsuite.reports.results.record import WRONG_NUMBERS
from etsuite.reports.results.text import clip, count, first_line, markdown, place, printable, some, verdict_at
from etsuite.reports.store.files import as_json_file, replace_file


def in_order(state: State) -> list[Cause]:
    """New causes first, and of those, wrong numbers; then by how many graphs hit each."""
    return sorted(state.causes, key=lambda c: (bool(c.fault), c.result.verdict not in WRONG_NUMBERS, -len(c.cases)))


def new_causes(state: State) -> list[Cause]:
    return [cause for cause in in_order(state) if not cause.fault]


def sentence(cause: Cause) -> str:
    if cause.fault:
        return f"{cause.fault}: {cause.title}"
    result, operators = cause.result, some((node.operator for node in cause.graphs[0].values()), 6)
    role = "in" if cause.culprit and (cause.culprit.confirmed or result.verdict == "error") else "perhaps in"
    where = f", {role} {place(cause.culprit)}" if cause.culprit else ""
    return f"{operators}: {verdict_at(result.verdict, result.stage)}{where}: {clip(first_line(result.message), 200)}"


def progress(state: State) -> str:
    failed, causes = sum(len(cause.cases) for cause in state.causes), count(len(state.causes), "cause")
    return f"{count(state.graphs, 'graph')}; {failed:,} failed, of {causes}; {len(new_causes(state))} new"


def totals(state: State) -> list[str]:
    verdicts = ", ".join(f"{n:,} {name}" for name, n in sorted(state.verdicts.items(), key=lambda item: -item[1]))
    ran = f"{count(state.graphs, 'graph')} on {state.settings.flow} in {state.seconds / 60:.1f} minutes"
    lines = [f"{ran}: {verdicts or 'none ran'}."]
    if state.avoided:
        lines.append(f"{count(state.avoided, 'more graph')} had the pattern of a known cause, and did not run.")
    if state.lines:
        lines.append(f"The graphs that were traced reached {count(state.lines_reached, 'line')} of the backend.")
    return [*lines, *unchecked(state)]


def unchecked(state: State) -> list[str]:
    """Return why the run does not vouch for the backend, even if it found no new cause."""
    lines = []
    if state.invalid:
        lines.append(
            f"These failed before the backend had a part in them, which is etsuite's fault: {some(state.invalid)}"
        )
    if not state.verdicts.get("pass"):
        lines.append("NO GRAPH PASSED on the backend, so this run does not show that any of its numbers are right.")
    return lines


def terminal(state: State, folder: Path, width: int) -> str:
    lines = []
    for heading, causes in _groups(state).items():
        lines.append(heading)
        for cause in causes:
            first, indent = f"{count(len(cause.cases), 'graph'):>12}  ", " " * 14
            lines += wrapped(sentence(cause), width, first, indent)
            if not cause.fault:
                script = shlex.join(["python", str(folder / cause.script)]) if cause.script else ""
                lines += [indent + printable(line) for line in (cause.problem, script) if line]
        lines.append("")
    ending = "Each script has its bug report beside it, as a .md file." if state.causes else ""
    return "\n".join(
        [*lines, *map(printable, totals(state)), printable(f"Findings: {folder / FINDINGS_FILE}. {ending}".strip())]
    )


def write_files(state: State, folder: Path) -> None:
    findings = [
        {
            "case": cause.result.case,
            "verdict": cause.result.verdict,
            "stage": cause.result.stage,
            "fault": cause.fault,
            "culprit": cause.culprit,
            "triggers": cause.triggers,
            "script": str(folder.absolute() / cause.script) if cause.script else None,
            "graphs": len(cause.cases),
            "cases": cause.cases,
            "sentence": sentence(cause),
            "problem": cause.problem,
        }
        for cause in in_order(state)
    ]
    replace_file(folder / FINDINGS_FILE, [as_json_file(findings)])
    parts = [
        f"# Fuzzing {markdown(state.settings.flow)}, seed {state.settings.seed}\n",
        markdown(" ".join(totals(state))) + "\n",
    ]
    for heading, causes in _groups(state).items():
        rows = [[len(c.cases), f"{sentence(c)} {c.problem}".strip(), c.result.case, c.script] for c in causes]
        parts.append(f"## {heading}\n\n{Table(['graphs', 'cause', 'first graph', 'script'], rows).markdown()}")
    replace_file(folder / "summary.md", ["\n".join(parts).encode()])


def _groups(state: State) -> dict[str, list[Cause]]:
    groups = {"new cause": new_causes(state), "known cause": [cause for cause in in_order(state) if cause.fault]}
    return {count(len(causes), noun): causes for noun, causes in groups.items() if causes}
