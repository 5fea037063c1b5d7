"""Time and memory of `etsuite diff` and `etsuite report` on large synthetic runs.

    python benchmarks/reports.py [RESULTS...]      default: 100000

Also times the page's filters, where Chromium and Playwright are installed.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import msgspec

from etsuite.reports.results.record import STAGES, QuantParams, Result, RunInfo

FLOWS = [f"flow_{letter}" for letter in "abcdefghij"]
OPERATORS = [f"op_{first}{second}" for first in "abcdefghij" for second in "abcdefghijklmnopqrst"]
AXES = ["channels_last", "float16", "bfloat16", "int32", "empty", "rank0", "nonfinite", "dynamic"]
COMMANDS = {
    "diff": ["diff", "old", "new"],
    "report html": ["report", "new", "--out", "report.html"],
    "report html, with baseline": ["report", "new", "--baseline", "old", "--out", "report.html"],
    "report md": ["report", "new", "--out", "report.md"],
    "report csv": ["report", "new", "--out", "report.csv"],
}
RUN_AND_CHECK = """
import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
from etsuite.cli import main
main()
"""
TIME_FILTER = """([name, text]) => {
    const control = document.querySelector(`[name=${name}]`), start = performance.now();
    control.value = text;
    control.dispatchEvent(new Event("input", { bubbles: true }));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def synthetic_result(number: int, rng: random.Random) -> Result:
    """Every field filled as a real run fills it. About one in ten fails, and no two runs fail alike."""
    index, flow = divmod(number, len(FLOWS))
    operator, axis = OPERATORS[index % len(OPERATORS)], AXES[index // len(OPERATORS) % len(AXES)]
    case = f"{operator}[2x3x{index}-{axis}]"
    result = Result(
        case=case,
        flow=FLOWS[flow],
        verdict="pass",
        stage="compare",
        evidence="runtime",
        about=[operator],
        credited=[operator],
        ops=[f"aten.{name}.default" for name in (operator, "view_copy", "permute_copy", "clone")],
        tags=[axis],
        snr_db=rng.gauss(100, 2),
        cosine=1 - rng.random() * 1e-6,
        max_error=rng.random() * 1e-5,
        mean_error=rng.random() * 1e-6,
        bound_ratio=rng.random(),
        worst=f"output 0 at [1, 2, {index}]: got {rng.random()}, expected {rng.random()}",
        delegates=1,
        delegated_ops={f"aten.{operator}.default": 1, "aten.view_copy.default": 2},
        cpu_ops={"aten.clone.default": 1},
        input_quant=[QuantParams(rng.random(), 0)],
        output_quant=[QuantParams(rng.random(), -128)],
        metrics={"vela_cycles": 1000.0 + index, "vela_sram_bytes": 4096.0},
        pte_sha256=rng.randbytes(32).hex(),
        pte_bytes=2000 + index,
        seconds=rng.random(),
        stage_seconds={stage: rng.random() for stage in STAGES},
        command=f"etsuite run --flow {FLOWS[flow]} --et-seed 0 '{case}'",
    )
    luck = rng.random()
    if luck < 0.05:
        result.verdict, result.message = "mismatch", f"{rng.randrange(99)} of 99 elements differ"
    elif luck < 0.1:
        result.verdict, result.stage = "error", "lower"
        result.message = f"RuntimeError: pass {rng.choice(OPERATORS[:30])} rejects node_{index} of shape [2, {index}]"
    return result


def write_run(folder: Path, size: int, seed: int) -> None:
    folder.mkdir()
    rng = random.Random(seed)
    info = RunInfo(complete=True, packages={"executorch": f"1.{seed}.0"}, plan={flow: [] for flow in FLOWS})
    with open(folder / "results.jsonl", "wb") as file:
        for number in range(size):
            result = synthetic_result(number, rng)
            info.plan[result.flow].append(result.case)
            file.write(msgspec.json.encode(result) + b"\n")
    (folder / "run.json").write_bytes(msgspec.json.encode(info))


def measure(arguments: list[str], folder: Path) -> str:
    start = time.perf_counter()
    with open(folder / "stdout", "w+") as out:
        child = subprocess.Popen([sys.executable, "-c", RUN_AND_CHECK, *arguments], cwd=folder, stdout=out)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        *printed, torch = out.read().splitlines()
    if not printed or child.returncode != (arguments[0] == "diff"):
        raise SystemExit(f"etsuite {' '.join(arguments)} exited {child.returncode}")
    cpu = usage.ru_utime + usage.ru_stime
    return f"{seconds:6.1f} s  {cpu:6.1f} s CPU  {usage.ru_maxrss / 1024:6.0f} MB  imported torch: {torch}"


def measure_page(page_file: Path, chromium: str) -> str:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        start = time.perf_counter()
        page.goto(page_file.as_uri(), timeout=0)
        opened = time.perf_counter() - start
        steps = [("q", "op_a"), ("q", ""), ("verdict", "mismatch"), ("flow", FLOWS[0])]
        filters = {f"{name}={text}": round(page.evaluate(TIME_FILTER, [name, text])) for name, text in steps}
    return f"{page_file.stat().st_size / 1e6:.0f} MB, opens in {opened:.1f} s, filters in ms: {json.dumps(filters)}"


def main() -> None:
    chromium = shutil.which("chromium")
    for size in map(int, sys.argv[1:] or ["100000"]):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_run(folder / "old", size, seed=1)
            write_run(folder / "new", size, seed=2)
            print(f"{size:,} results a run")
            for label, arguments in COMMANDS.items():
                print(f"  {label:28}{measure(arguments, folder)}", flush=True)
            if chromium and find_spec("playwright"):
                print(f"  {'page':28}{measure_page(folder / 'report.html', chromium)}", flush=True)


if __name__ == "__main__":
    main()
