"""The reach of runs by folder, pass and visitor, and as coverage.py's own data."""

import ast
import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coverage

from etsuite.reach import files
from etsuite.reach.store import Part
from etsuite.reports.render.layout import Table
from etsuite.reports.results.record import Key, ReportError
from etsuite.reports.store.files import refuse_run_file, replace_file, writing


@dataclass
class Reaches:
    sources: dict[str, str]
    lines: dict[str, int]  # all that ran, by file
    cases: dict[str, dict[int, set[Key]]]  # by file and by set of lines


def combine(parts: Sequence[Part]) -> Reaches:
    total = Reaches({}, defaultdict(int), defaultdict(lambda: defaultdict(set)))
    for part in parts:
        for name, text in part.sources.items():
            if total.sources.setdefault(name, text) != text:
                raise ReportError(f"these runs saw different versions of {name}. Give runs of one version.")
        for name, lines in part.sets:
            total.lines[name] |= lines
        holders = [total.cases[name][lines] for name, lines in part.sets]
        for case, sets in part.cases.items():
            key = part.header.flow, case
            for position in sets:
                holders[position].add(key)
    return total


def tables(reaches: Reaches) -> dict[str, Table]:
    """`folders` counts all statements, as coverage.py does. `classes` counts those inside methods."""
    folders: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    classes: list[list[Any]] = []
    for name, statements, missing in _analyse(reaches):
        totals = folders[name.rpartition("/")[0] or name]
        totals[0] += len(statements)
        totals[1] += len(statements - missing)
        for node in ast.parse(reaches.sources[name]).body:
            if isinstance(node, ast.ClassDef) and (own := statements & (inside := _lines_in_methods(node))):
                mask = sum(1 << line for line in inside)
                cases = set().union(*(keys for lines, keys in reaches.cases[name].items() if lines & mask))
                counts = _counts(len(own), len(own - missing))
                classes.append([node.name, _kind(node), *counts, len(cases), name, node.lineno, sorted(own & missing)])
    # A shared package holds many passes that this backend never imports.
    classes.sort(key=lambda row: (not reaches.lines[row[-3]], -len(row[-1])))
    counted = ["statements", "reached", "percent"]
    return {
        "folders": Table(
            ["folder", *counted], [[name, *_counts(*pair)] for name, pair in sorted(folders.items()) if pair[0]]
        ),
        "classes": Table(["name", "kind", *counted, "cases", "file", "line", "unreached"], classes),
    }


def _counts(statements: int, reached: int) -> list[int]:
    return [statements, reached, 100 * reached // statements]


def _analyse(reaches: Reaches) -> Iterator[tuple[str, set[int], set[int]]]:
    """Each file's statements, and those that never ran. It reads the recorded text, and needs no checkout."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: os.path.join(os.path.realpath(folder), f"{i}.py") for i, name in enumerate(reaches.sources)}
        measured = coverage.Coverage(data_file=None, config_file=False)
        measured.get_data().add_lines({path: _numbers(reaches.lines[name]) for name, path in paths.items()})
        for name, path in paths.items():
            Path(path).write_text(reaches.sources[name], encoding="utf-8")
            with contextlib.suppress(coverage.exceptions.NotPython):  # a template, which nothing can import
                _, statements, _, missing, _ = measured.analysis2(path)
                yield name, set(statements), set(missing)


def _numbers(lines: int) -> list[int]:
    return [line for line in range(1, lines.bit_length()) if lines >> line & 1]


def _lines_in_methods(node: ast.ClassDef) -> set[int]:
    methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
    return {line for method in methods for line in range(method.body[0].lineno, (method.end_lineno or 0) + 1)}


def _kind(node: ast.ClassDef) -> str:
    names = [node.name, *map(ast.unparse, node.bases)]
    if any(name.endswith(("Pass", "PassBase", "Transform")) for name in names):
        return "pass"
    return "visitor" if any(name.endswith("Visitor") for name in names) else "other"


def write_data(reaches: Reaches, out: Path) -> list[str]:
    """Write the lines under the paths that the files have here. Returns the files that are not here as recorded."""
    refuse_run_file(out)
    with writing(out):
        if out.is_file() and out.stat().st_size and not out.read_bytes().startswith(b"SQLite format 3"):
            raise ReportError(f"{out} is not coverage.py's data, so it is not overwritten. Choose another name.")
        out.parent.mkdir(parents=True, exist_ok=True)
    names = files.Names(Path.cwd())
    here: Mapping[str, Path | None] = {name: names.locate(name) for name in reaches.sources}
    same = {name: path for name, path in here.items() if path and files.read_source(path) == reaches.sources[name]}
    with tempfile.TemporaryDirectory() as folder:
        data = coverage.CoverageData(os.path.join(folder, "data"))
        data.add_lines({str(path): _numbers(reaches.lines[name]) for name, path in same.items()})
        data.close()
        replace_file(out, [Path(folder, "data").read_bytes()])
    return sorted(here.keys() - same.keys())
