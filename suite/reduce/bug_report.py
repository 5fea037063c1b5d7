"""A reduction in words: for the terminal, and as Markdown to paste into an issue."""

import importlib.metadata
import platform
import re
import shlex
from pathlib import Path

from etsuite.explain.explanation import comparison_lines, place
from etsuite.reduce.reduction import Reduction
from etsuite.reduce.script import Script
from etsuite.reduce.verify import Verification
from etsuite.reports.catalogue.causes import whose_fault
from etsuite.reports.render.layout import Table
from etsuite.reports.results.text import count, first_line, markdown, printable, some, verdict_at
from etsuite.sketch.graph import is_channels_last

_PACKAGES = ("executorch", "torch", "torchao")
_FORMATS = ("contiguous", "channels_last")


def findings(reduction: Reduction, script: Script, verification: Verification | None) -> list[str]:
    """Sentences, not yet escaped."""
    left, culprit = reduction.sketch.operators, reduction.culprit
    before = count(reduction.operators_before, "operator")
    lines = [f"Reduced {reduction.case.id} from {before} to {len(left)}."]
    if len(left) == reduction.operators_before:
        lines = [f"{reduction.case.id} has {before}."]
    if culprit:
        where = f" ({', '.join(filter(None, [f'node {culprit.name}', culprit.origin]))})"
        others = some(step.target for step in left if step is not culprit)
        lines.append(f"The first to go wrong is {culprit.target}{where}{others and f', together with {others}'}.")
    if (explanation := reduction.explanation) and explanation.culprit:
        role = "culprit" if explanation.culprit.confirmed else "main suspect"
        lines.append(f"The {role} is {place(explanation.culprit)}. {explanation.sentence}")
    if not reduction.finished:
        lines.append(f"The search was stopped early, so the {'tensors' if culprit else 'graph'} may shrink further.")
    lines += script.gaps
    if verification is None:
        lines.append("The script has not been run.")
    elif verification.problem:
        lines.append(f"The script does NOT show the failure: {verification.problem}. Its model fails under etsuite.")
    else:
        lines.append("The script was run without etsuite, and fails in the same way.")
    return lines


def render_report(reduction: Reduction, path: Path, script: Script, verification: Verification | None) -> str:
    result, flow = reduction.result, reduction.flow
    env, whole = flow.env(), reduction.original.message
    nodes = [printable(line) for line in reduction.explanation.nodes] if reduction.explanation else []
    roles = dict.fromkeys(reduction.sketch.constants, "constant")
    tensors = [
        [name, roles.get(name, "input"), str(list(t.shape)), str(t.dtype), _FORMATS[is_channels_last(t)]]
        for name, t in reduction.sketch.tensors.items()
    ]
    facts = {
        "Failure": f"{verdict_at(result.verdict, result.stage)}: {first_line(result.message)}",
        "Worst element": result.worst,
        "Likely at fault": whose_fault(result, quantized=flow.quantize, has_backend=flow.is_delegated or flow.quantize),
        "Delegated": ", ".join(result.delegated_ops),
        "Left to the CPU": ", ".join(result.cpu_ops),
        "Numbers from": "" if result.evidence == "none" else result.evidence,
        "In the whole model": first_line(whole) if whole != result.message else "",
        "Seed": str(reduction.seed),
        "Versions": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES),
        "Host": f"Python {platform.python_version()}, {platform.system()} {platform.machine()}",
    }
    command = " ".join(
        [*(f"{name}={shlex.quote(value)}" for name, value in env.items()), "python", script_argument(path)]
    )
    data = f" It reads {markdown(path.with_suffix('.pt').name)}: attach that file too." if script.stored else ""
    parts = [
        f"# {markdown(reduction.headline)}",
        markdown(" ".join(findings(reduction, script, verification))),
        "\n".join(f"- {name}: {markdown(value)}" for name, value in facts.items() if value),
        Table(["tensor", "role", "shape", "dtype", "memory format"], tensors).markdown().rstrip(),
        *([_fenced("\n".join(nodes), "diff")] if nodes else []),
        *_compiler_parts(reduction, path),
        f"## To reproduce\n\nSave the script below, and run it.{data}",
        _fenced(printable(command), "sh"),
        _fenced(script.text, "python"),
        *(["## Output", _fenced(_without_folders(verification.output), "text")] if verification else []),
    ]
    return "\n\n".join(parts) + "\n"


def _compiler_parts(reduction: Reduction, path: Path) -> list[str]:
    found, folder = reduction.explanation and reduction.explanation.miscompiled, reduction.compiler_folder(path)
    if not found or not folder:
        return []
    table = [_fenced("\n".join(map(printable, comparison_lines(found))), "text")] if found.settings else []
    return [*table, markdown(f"The folder {folder.name} has a report for the maintainers of {found.compiler}.")]


def script_argument(path: Path) -> str:
    return shlex.quote(f"./{path.name}" if path.name.startswith("-") else path.name)


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _without_folders(output: str) -> str:
    """A report goes to strangers, who need a file's place in its package and not on this machine."""
    return re.sub(r'File "(?:[^"]*site-packages/|[^"]*/)', 'File "', output)
