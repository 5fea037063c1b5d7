"""Times etsuite against ExecuTorch's own suite. docs/measurements.md gives the figures.

python benchmarks/speed.py [peer [FLOW...] | first | workers | drift | restart]
python benchmarks/speed.py against PYTHON [FLOW...]      PYTHON has another version of etsuite
"""

import contextlib
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

HERE = Path(__file__).parent.resolve()
FLOWS = ["portable", "xnnpack", "xnnpack_static_int8_per_channel", "arm_tosa_int"]
PEER = ["-p", "no:etsuite", "-p", "executorch.backends.test.suite.conftest"]
OURS = ["--et-no-rerun", "--et-baseline=none"]


@dataclass
class Timing:
    first: float  # seconds from the command to the first verdict
    gaps: list[float]  # seconds between verdicts
    total: float
    peak_gb: float  # all processes together, with shared pages counted once
    largest_gb: float  # the largest single process


def measure(args: list[str], cores: int = 1, python: str = sys.executable, first_core: int = 0, **env: str) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        stamps = Path(folder, "stamps")
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        imports = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"STOPWATCH": str(stamps), "PYTHONPATH": imports, "PATH": path, "OMP_NUM_THREADS": "1"} | env
        command = [python, "-m", "pytest", "-p", "stopwatch", "-p", "no:cacheprovider", "--noconftest", *args]
        chosen = sorted(os.sched_getaffinity(0))[first_core : first_core + cores]
        started, peak, largest = time.time(), 0, 0
        with open(Path(folder, "log"), "w") as log:
            process = psutil.Popen(
                command, cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT,
                preexec_fn=lambda: os.sched_setaffinity(0, chosen),
            )  # fmt: skip
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                memory = [p.memory_full_info() for p in (process, *process.children(recursive=True))]
                peak, largest = max(peak, sum(m.pss for m in memory)), max(largest, *(m.rss for m in memory))
                process.wait(2)
        total = time.time() - started
        if not stamps.exists():
            sys.exit(f"no test ran:\n{Path(folder, 'log').read_text()}")
        times = sorted(map(float, stamps.read_text().split()))
    return Timing(times[0] - started, [b - a for a, b in pairwise(times)], total, peak / 2**30, largest / 2**30)


def small_cases(*args: str, **env: str) -> Timing:
    return measure([str(HERE / "small_cases.py"), *args], **env)


def peer(*flows: str) -> None:
    print("| flow | mean warm case, s | median, s | first verdict, s | peak memory, GB |\n|---|---|---|---|---|")
    for flow in flows or FLOWS:
        theirs, ours = small_cases(*PEER, "-m", f"flow_{flow}"), small_cases("--flow", flow, *OURS)
        if len(theirs.gaps) != len(ours.gaps):
            sys.exit(f"{flow}: the peer ran {len(theirs.gaps) + 1} cases and etsuite {len(ours.gaps) + 1}")
        pairs = [[average(t.gaps) for t in (theirs, ours)] for average in (statistics.mean, statistics.median)]
        cells = [f"{a:.2f} / {b:.2f} = {a / b:.1f}x" for a, b in (*pairs, (theirs.first, ours.first))]
        print(f"| `{flow}` | {' | '.join(cells)} | {theirs.peak_gb:.2f} / {ours.peak_gb:.2f} |", flush=True)


def against(python: str, *flows: str) -> None:
    """Both run at once, each on a core, since the speed of a shared machine changes from minute to minute."""
    for flow in flows or ("xnnpack", "arm_ethos_u55"):
        args = [str(HERE / "small_cases.py"), "--flow", flow, *OURS]
        with ThreadPoolExecutor() as pool:
            other = pool.submit(measure, args, python=python, first_core=1)
            ours, theirs = measure(args), other.result()
        pairs = {"a warm case": [statistics.mean(t.gaps) for t in (theirs, ours)], "start": [theirs.first, ours.first]}
        cells = [f"{name} {a:.2f} / {b:.2f} s = {a / b:.2f}x" for name, (a, b) in pairs.items()]
        print(f"{flow}: {'; '.join(cells)}", flush=True)


def first(flow: str = "xnnpack") -> None:
    """One start says little on a shared machine, so this takes the median of three, in turns."""
    one_case = [str(HERE / "small_cases.py"), "-k", "add_broadcast"]
    for cores in (1, 2):
        suites = [*PEER, "-m", f"flow_{flow}"], ["--flow", flow, *OURS]
        laps = [[measure([*one_case, *suite], cores).first for suite in suites] for _ in range(3)]
        theirs, ours = map(statistics.median, zip(*laps, strict=True))
        print(f"{flow}, first verdict on {cores} cores: {theirs:.1f} / {ours:.1f} s = {theirs / ours:.1f}x", flush=True)


def workers(flow: str = "arm_ethos_u55") -> None:
    one, two = (measure(["--et-builtin", "--flow", flow, *OURS, *extra], cores=2) for extra in ([], ["-n", "2"]))
    print(f"{flow} smoke tier: {one.total:.1f} s alone, {two.total:.1f} s with -n 2: {one.total / two.total:.2f}x")


def drift(flow: str = "xnnpack") -> None:
    timing = small_cases("--flow", flow, *OURS, LAPS="25")
    fifth = (len(timing.gaps) + 1) // 5
    means = [f"{statistics.mean(timing.gaps[at * fifth : (at + 1) * fifth]):.3f}" for at in range(5)]
    print(f"{flow}, {len(timing.gaps) + 1} cases: s per case by fifths: {', '.join(means)}")
    print(f"largest process: {timing.largest_gb:.2f} GB")


def restart(flow: str = "xnnpack") -> None:
    import torch

    from etsuite import Case, Subject
    from etsuite.flow.registry import Registry
    from etsuite.pipeline.job import Job
    from etsuite.workers.pool import Pool, Settings

    [chosen] = Registry().select([flow])
    fine = Job(Case("linear", lambda: Subject(torch.nn.Linear(8, 5), [(torch.randn(6, 8),)])), chosen)
    crash = Job(Case("crash", os.abort), chosen)
    with contextlib.closing(Pool([chosen], Settings(rerun=False))) as pool:

        def seconds(*jobs: Job) -> float:
            started = time.perf_counter()
            for job in jobs:
                pool.run(job)
            return time.perf_counter() - started

        seconds(fine)
        costs = [seconds(crash, fine) - seconds(fine) for _ in range(10)]
    print(f"{flow}: a crash and a new worker cost {statistics.median(costs):.3f} s more than a warm case")


if __name__ == "__main__":
    parts = {function.__name__: function for function in (peer, first, restart, workers, drift)}
    if sys.argv[1:2] == ["against"] and sys.argv[2:]:
        sys.exit(against(*sys.argv[2:]))
    if sys.argv[1:] and sys.argv[1] not in parts:
        sys.exit(__doc__)
    for name in sys.argv[1:2] or parts:
        parts[name](*sys.argv[2:])
