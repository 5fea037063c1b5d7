"""The command-line flags."""

import argparse
import math
import re
from types import SimpleNamespace
from typing import Any

# The flags that name a folder of the user's data, and the variables that hand it to the models.
DATA_VARIABLES = {
    "--et-calibration-data": "ETSUITE_CALIBRATION_DATA",
    "--et-evaluation-data": "ETSUITE_EVALUATION_DATA",
}


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _requirement(text: str) -> str:
    from etsuite.reports.results.requirements import parse_goal

    try:
        return str(parse_goal(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/3")
    return int(found[1]), int(found[2])


def runs_tests(config: Any) -> bool:
    """Whether pytest runs the tests, and does not only list them or their fixtures."""
    listing = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
    return not any(config.getoption(name, False) for name in listing)


def add_options(group: Any) -> None:
    def option(flag: str, metavar: str, text: str, **details: Any) -> None:
        group.addoption(flag, metavar=metavar, help=text, **details)

    def switch(flag: str, text: str) -> None:
        group.addoption(flag, action="store_true", help=text)

    flows = "the flows to test: names, globs, NAME+OPTION=VALUE, FILE.py:NAME, recipe:NAME or upstream:NAME; repeatable"
    option("--flow", "NAME[,NAME...]", flows, dest="et_flow", action="append")
    option("--et-tier", "smoke|full", "default: smoke", choices=("smoke", "full"), type=str.lower)
    option("--et-op", "NAME", "every case about this ATen operator, in any tier; repeatable", action="append")
    option(
        "--et-case",
        "ID",
        "the case with this id, in any tier, or graphs as in graph[v1-0..99]; repeatable",
        action="append",
    )
    switch("--et-builtin", "collect the built-in cases, as `etsuite run` does")
    switch("--et-opinfo", "add cases made of torch's OpInfo samples, tagged opinfo")
    option("--et-report-dir", "DIR", "the run's folder; default: a new one under etsuite-runs/")
    option("--et-baseline", "PATH|none", "a run's folder or expectations; default: the shipped expectations")
    option("--et-seed", "N", "the seed of inputs and weights; default: 0", type=int, default=0)
    required = "a right program that misses it is `unmet`; any metric, snr_db or pte_bytes, with >= or <=; repeatable"
    option("--et-require", "'METRIC>=X'", required, action="append", type=_requirement)
    option("--et-timeout", "SECONDS", "the time limit of a case; default: by its flow and its size", type=_positive)
    option("--et-memory", "GB", "the memory limit of a worker; default: 80%% of the machine's", type=_positive)
    option("--et-shard", "I/N", "run the I-th of N parts, from 1", type=_shard)
    option("--et-durations", "RUN", "an earlier run's folder, whose timings balance the shards")
    switch("--et-resume", "finish the interrupted run in --et-report-dir")
    switch("--et-coverage", "record which lines of the backend each case reaches, in the run's folder")
    option("--et-changed", "RUN", "the cases that reach what was edited since that run, which is also the baseline")
    option("--et-minutes", "M", "run the most telling cases first, and start none after M minutes", type=_positive)
    switch("--et-in-process", "use no worker, so that --pdb, breakpoints and monkeypatch reach the backend")
    switch("--et-stock", "leave torch and ExecuTorch unpatched")
    switch("--et-no-rerun", "do not run an unexpected failure again to tell flaky from real")
    switch("--et-keep-artifacts", "save each program, its inputs and its expected outputs in the run's folder")
    option("--et-calibration-data", "DIR", "your own calibration inputs for the pretrained models")
    option("--et-evaluation-data", "DIR", "your own evaluation inputs for the pretrained models")


def help_text() -> str:
    """Return the text of `etsuite run --help`. pytest's own would bury these flags among a hundred others."""
    parser = argparse.ArgumentParser(
        "etsuite run",
        usage="%(prog)s --flow NAME [FLAG...]",
        description="Run the built-in cases under pytest, from any folder.",
        epilog="It also takes pytest's flags, such as -k, -m, -n, -x and -v. `pytest --help` lists them.",
        add_help=False,
    )
    add_options(SimpleNamespace(addoption=parser.add_argument))
    return parser.format_help()
