"""The runner for Arm's simulators, against a stand-in, and the emulator in their place."""

import sys

import pytest

from etsuite.flows.arm import corstone, ethos_u_flow
from etsuite.workers.loading import search_path

pytest.importorskip("tosa_reference_model")
pytest.importorskip("ethosu")

# It can only add. It prints what its "ELF" holds, and keeps its arguments beside that.
_SIMULATOR = """
import sys, numpy
from pathlib import Path
settings = dict(argument.split("=", 1) for argument in sys.argv if "=" in argument)
folder, words = Path(settings["CPU.semihosting-cwd"]), settings["CPU.semihosting-cmd_line"].strip("'").split()
named = lambda flag: [folder / word for before, word in zip(words, words[1:]) if before == flag]
assert b"EthosUBackend" in named("-m")[0].read_bytes()
elf = Path(sys.argv[sys.argv.index("-a") + 1])
elf.with_name("arguments").write_text(" ".join(sys.argv))
print(elf.read_text())
sum(numpy.fromfile(path, "float32") for path in named("-i")).tofile(f"{named('-o')[0]}-0.bin")
"""


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    def configure(prints, board=corstone.CORSTONE_300, target="ethos-u55-128", name="mine", **options):
        (elf := tmp_path / "runner.elf").write_text(prints)
        (fvp := tmp_path / "fvp").write_text(f"#!{sys.executable}{_SIMULATOR.replace('CPU', board.cpu)}")
        fvp.chmod(0o755)
        monkeypatch.setenv(f"{board.variable}_ELF", str(elf))
        monkeypatch.setenv(f"{board.variable}_FVP", str(fvp))
        return ethos_u_flow(name, target, board, **options)

    return configure


@pytest.mark.parametrize(
    ("board", "target", "variable", "name"),
    [
        (corstone.CORSTONE_300_U65, "ethos-u65-512", "ETSUITE_CORSTONE_300_U65", "Corstone-300 U65"),
        (corstone.CORSTONE_320, "ethos-u85-256", "ETSUITE_CORSTONE_320", "Corstone-320"),
    ],
)
def test_it_runs_with_the_programs_macs_and_the_cases_limit(run, simulated, tmp_path, board, target, variable, name):
    result = run(simulated("I [executorch] done", board, target, timeout=1234), "add")
    assert (result.verdict, result.evidence, result.runner, result.eager_ops) == ("pass", "emulator", name, [])
    assert board.variable == variable
    arguments = (tmp_path / "arguments").read_text()
    assert f"ethosu.num_macs={target[-3:]} " in arguments
    assert arguments.endswith("--timelimit 1234")


def test_a_simulator_that_is_named_and_absent_is_a_missing_requirement(monkeypatch, tmp_path):
    monkeypatch.setenv("ETSUITE_CORSTONE_300_ELF", str(tmp_path / "none.elf"))
    monkeypatch.setenv("ETSUITE_CORSTONE_300_FVP", str(tmp_path / "none"))
    missing = ethos_u_flow("mine", "ethos-u55-128", corstone.CORSTONE_300).missing()
    assert [requirement.what for requirement in missing] == [
        f"the runner {tmp_path}/none.elf",
        f"the simulator {tmp_path}/none",
    ]


@pytest.mark.parametrize(
    ("prints", "verdict", "message"),
    [
        ("Hard fault. irq=-13", "error", "fvp reported a failure: Hard fault. irq=-13"),
        (
            "Info: Simulation is stopping. Reason: CPU time has been exceeded.",
            "timeout",
            "raise the limit with --timeout",
        ),
        (
            "E [executorch:method.cpp:819] Missing operator: [2] aten::topk.values\n"
            "E [executorch:method.cpp:819] Missing operator: [3] aten::where.self_out",
            "lowered",
            "add aten::topk.values,aten::where.self_out to its --select_ops_list",
        ),
    ],
)
def test_what_it_prints_decides_the_verdict_though_it_exits_with_0(run, simulated, prints, verdict, message):
    result = run(simulated(prints), "add")
    assert (result.verdict, result.message.endswith(message)) == (verdict, True), result.message


def test_a_known_failure_reads_as_it_does_without_a_simulator(run, simulated, registry):
    plain, flow = registry.flows["arm_ethos_u55"], simulated("Hard fault.", name="arm_ethos_u55")
    with_simulator, without = run(flow, "lost_output"), run(plain, "lost_output")
    assert (with_simulator.verdict, with_simulator.message) == ("error", without.message)
    assert with_simulator.runner == "TOSA reference model"
    assert flow.expectations == plain.expectations


_ARM_TESTS = """
import torch
from executorch.backends.arm.test import common
from executorch.backends.arm.test.tester.test_pipeline import EthosU55PipelineINT, EthosU85PipelineINT

def run(model, batch):
    EthosU55PipelineINT(model, (torch.randn(batch, 4, 8, 8),), [], []).run()

@common.XfailIfNoCorstone300
def test_right():
    run(torch.nn.Conv2d(4, 6, 3, 2, 1, groups=2), 1)

@common.XfailIfNoCorstone320
def test_right_on_u85():
    EthosU85PipelineINT(torch.nn.Linear(4, 6), (torch.randn(2, 4),), [], []).run()

@common.XfailIfNoCorstone300
def test_wrong():
    run(torch.nn.Conv2d(4, 6, 3, 2, 1, groups=2), 2)
"""


def test_a_test_that_is_written_for_the_simulator_runs_on_the_emulator(pytester, monkeypatch):
    monkeypatch.setenv("PATH", search_path())
    pytester.makepyfile(_ARM_TESTS)
    done = pytester.runpytest_subprocess("--et-corstone", "-rf", "--tb=line")
    done.assert_outcomes(passed=2, failed=1)
    done.stdout.fnmatch_lines(["Tests that ran on etsuite's Ethos-U emulator*: 3", "FAILED *test_wrong*"])
