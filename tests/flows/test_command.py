import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from etsuite import CommandRunner, TestFlow
from etsuite.flows.xnnpack import xnnpack_flow

RUN_PTE = str(Path(__file__).parents[2] / "examples" / "run_pte.py")


def shell(script, *arguments, **options):
    return TestFlow("board", backend="board", runner=CommandRunner(["sh", "-c", script, "sh", *arguments]), **options)


@pytest.fixture
def copy(function):
    """A model that `cp` can execute."""
    return lambda: (function(torch.clone), (torch.randn(2, 3),))


def test_a_separate_process_runs_the_program(run, function):
    def build():
        image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        model = function(lambda x, h, i, k: (x.relu(), h + h, i * k, i > 2))
        return model, (image, torch.randn(4).bfloat16(), torch.arange(6), 3)

    runner = CommandRunner([sys.executable, RUN_PTE, "{program}", "{output}"], evidence="runtime")
    result = run(xnnpack_flow("elsewhere", runner=runner), build)
    assert (result.verdict, result.evidence, result.message) == ("pass", "runtime", "")
    assert "aten.relu.default" in result.delegated_ops


def test_the_name_of_a_case_never_reaches_the_command(run, copy, tmp_path):
    seen = tmp_path / "seen"
    flow = shell(f'cp "$1" "$2-0.bin"; echo "$@" > {seen}', "{inputs}", "{output}", "--all={inputs}", "{other}")
    result = run(flow, copy, id="it's; $(a b) `c`")
    assert (result.verdict, result.evidence) == ("pass", "device")
    words = seen.read_text().split()
    assert [Path(word).name for word in words] == ["i0.bin", "out", "i0.bin", "{other}"]


@pytest.mark.parametrize(
    ("script", "verdict", "message"),
    [
        ("echo booting; echo no device >&2; exit 3", "error", "sh exited with status 3: no device"),
        ("kill -SEGV $$", "crash", "sh died of SIGSEGV"),
        ("true", "error", "the command wrote 0 of 1 output files, from out-0.bin on"),
        ('printf abcd > "$1-0.bin"', "mismatch", "out-0.bin has 4 bytes, expected 24 for torch.float32 [2, 3]"),
    ],
)
def test_a_command_that_fails_is_reported(run, copy, script, verdict, message):
    result = run(shell(script, "{output}"), copy)
    assert (result.verdict, result.stage, result.message) == (verdict, "run", message)


def test_the_time_limit_ends_the_command(run, copy, tmp_path):
    pid_file = tmp_path / "pid"
    # The limit is short, so the worker must have done its first-use work.
    assert run(shell('cp "$1" "$2-0.bin"', "{inputs}", "{output}"), copy).verdict == "pass"
    result = run(shell(f"echo $$ > {pid_file}; echo waiting; exec sleep 600", timeout=4), copy)
    assert (result.verdict, result.stage) == ("timeout", "run")
    assert "waiting" in result.log
    deadline = time.monotonic() + 5
    while (alive := is_alive(int(pid_file.read_text()))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive


def test_a_command_that_leaves_a_child_behind_has_ended(run, copy):
    flow = shell('cp "$1" "$2-0.bin"; sleep 60 &', "{inputs}", "{output}", timeout=30)
    assert run(flow, copy).verdict == "pass"


@pytest.mark.parametrize(
    ("refused", "verdict", "message"),
    [
        ("-lt 60", "lowered", "the command cannot take a dynamic size: it runs a program only at its upper bound"),
        ("-eq 24", "error", "sh exited with status 1"),
        ("-gt 12", "error", "sh exited with status 1"),
    ],
    ids=["all_below_the_bound", "one_size_of_this_program", "this_program"],
)
def test_a_command_that_takes_no_dynamic_size_is_told_from_a_program_that_fails(
    run, function, refused, verdict, message
):
    flow = shell(f'[ ! $(wc -c < "$1") {refused} ] && cp "$1" "$2-0.bin"', "{inputs}", "{output}")
    shapes = (({0: torch.export.Dim("rows", min=2, max=5)},),)
    result = run(flow, lambda: (function(torch.clone), (torch.randn(3, 3),), shapes))
    assert (result.verdict, result.message) == (verdict, message)


def test_inputs_that_the_program_writes_come_back_from_a_command(run, function):
    runner = CommandRunner([sys.executable, RUN_PTE, "{program}", "{output}"])
    model = function(lambda x, total: total.add_(x).sum(0))
    result = run(xnnpack_flow("elsewhere", runner=runner), lambda: (model, (torch.randn(2, 3), torch.randn(2, 3))))
    assert (result.verdict, result.unchecked) == ("pass", [])


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_model_with_state_is_only_lowered(run):
    class Accumulate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    result = run(shell("false"), lambda: (Accumulate(), (torch.randn(3),)))
    assert (result.verdict, result.evidence) == ("lowered", "none")


def test_a_command_in_one_string_is_refused():
    with pytest.raises(TypeError, match="a list of arguments"):
        CommandRunner("adb shell run")
