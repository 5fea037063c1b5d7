"""What the edit loop saves, and what recording for it costs. Both are ratios within one run of this script.

python benchmarks/edit_loop.py watch FLOW [--saves N]
python benchmarks/edit_loop.py recording FLOW [PYTEST ARGUMENTS]
"""

import argparse
import ast
import os
import resource
import shutil
import statistics
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from etsuite.flow.registry import Registry
from etsuite.flows._common import executorch_path
from etsuite.reach.store import load_parts
from etsuite.reports.store.folder import load_run

CASE = "add[2x3x4x5]"


def start(folder: Path, *arguments: str) -> subprocess.Popen:
    env = os.environ | {"PYTHONPATH": str(folder), "PYTHONUNBUFFERED": "1"}
    command = [Path(sysconfig.get_path("scripts"), "etsuite"), *arguments]
    return subprocess.Popen(command, cwd=folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def read_until(process: subprocess.Popen, text: str) -> None:
    seen = ""
    while text not in seen:
        if not (line := process.stdout.readline()):
            raise SystemExit(f"the command ended without printing {text!r}:\n{seen}")
        seen += line


def copy_backend(backend: str, folder: Path) -> None:
    """The copy comes first on the path, so that no installed file is edited."""
    backends = folder / "executorch/backends"
    shutil.copytree(executorch_path(f"backends/{backend}"), backends / backend)
    for path in executorch_path("backends").iterdir():
        if path.name not in (backend, "__pycache__"):
            (backends / path.name).symlink_to(path)


def reached_statement(folder: Path, backend: str) -> tuple[Path, ast.stmt]:
    """One that the case reaches, and the warm-up does not."""
    (part,) = load_parts(next(folder.glob("etsuite-runs/*/1")))
    shared = dict(part.sets[position] for position in part.shared)
    for name, lines in sorted((part.sets[position] for position in part.cases[CASE]), reverse=True):
        for node in ast.walk(ast.parse(part.sources[name])) if f"/{backend}/" in name else ():
            if isinstance(node, ast.Assign) and (lines & ~shared.get(name, 0)) >> node.lineno & 1:
                return folder / name, node
    raise SystemExit(f"{CASE} reaches nothing that the warm-up does not")


def watch(folder: Path, flow: str, saves: int) -> None:
    backend = Registry().select([flow])[0].backend
    copy_backend(backend, folder)
    arguments = ["--flow", flow, "--et-case", CASE, "-v"]
    warm, cold = [], []
    with start(folder, "watch", *arguments) as watching:
        try:
            read_until(watching, "Waiting for a save")
            path, node = reached_statement(folder, backend)
            lines = path.read_text().split("\n")
            for _ in range(saves):
                lines.insert(node.lineno - 1, " " * node.col_offset + "pass")
                started = time.monotonic()
                path.write_text("\n".join(lines))
                read_until(watching, "PASSED")
                warm.append(time.monotonic() - started)
                read_until(watching, "Waiting for a save")

                started = time.monotonic()
                with start(folder, "run", *arguments) as command:
                    read_until(command, "PASSED")
                    cold.append(time.monotonic() - started)
                    command.communicate()
                print(f"save {warm[-1]:.1f} s, cold command {cold[-1]:.1f} s", flush=True)
        finally:
            watching.terminate()
    print(f"{flow}: a save takes {statistics.median(warm) / statistics.median(cold):.0%} of a cold command's time")


def recording(folder: Path, flow: str, arguments: list[str]) -> None:
    def cpu_seconds(name: str, *flags: str) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with start(
            folder, "run", "--flow", flow, f"--et-report-dir={name}", "--et-no-rerun", *flags, *arguments
        ) as run:
            read_until(run, "Results and tables")
            run.communicate()
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    plain, recorded = cpu_seconds("plain"), cpu_seconds("recorded", "--et-coverage")
    first, second = (
        [(r.case, r.verdict, r.pte_sha256) for r in load_run(folder / n).results] for n in ("plain", "recorded")
    )
    print(f"{flow}, {len(first)} cases: {recorded:.1f} / {plain:.1f} CPU seconds = {recorded / plain:.2f}x")
    print(f"{len(set(first) - set(second))} verdicts or programs differ")
    for path in (folder / "recorded/coverage").iterdir():
        print(f"{path.stat().st_size:,} bytes in {path.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["watch", "recording"])
    parser.add_argument("flow")
    parser.add_argument("--saves", type=int, default=3)
    options, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "watch":
            watch(Path(scratch), options.flow, options.saves)
        else:
            recording(Path(scratch), options.flow, rest)
