import re
import shlex
import xml.etree.ElementTree as ET

import pytest

TESTS = """
    import pytest, torch
    from etsuite import Case, Subject

    class Wrap(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function
        def forward(self, x):
            return self.function(x)

    sine = Case("sine", lambda: Subject(Wrap(torch.ops.aten.sin.default), [(torch.randn(4),)]), tags={"wavy"})
    rare = Case("rare[1]", sine.build, smoke=False)

    @pytest.mark.parametrize("width", [2, 3])
    def test_linear(test_runner, width):
        assert not test_runner._flow.quantize
        test_runner.lower_and_run_model(torch.nn.Linear(width, 4), (torch.randn(2, width),))

    def test_two_calls(test_runner):
        test_runner.lower_and_run_model(torch.nn.Linear(2, 2), (torch.randn(7),))
        test_runner.lower_and_run_model(torch.nn.Sigmoid(), (torch.randn(7),), generate_random_test_inputs=True)

    def test_undelegated(test_runner):
        test_runner.lower_and_run_model(Wrap(lambda x: x.cumsum(0)), (torch.randn(7),))

    def test_forgets_to_run(test_runner):
        pass

    @pytest.mark.skip(reason="not today")
    def test_skipped(test_runner):
        pass

    @pytest.mark.parametrize("text", ["<script>|=1+1"])
    def test_raises(test_runner, text):
        raise ValueError(text + "\\x1b[2J\\x00")
"""


@pytest.fixture(scope="module")
def first(shared_folder):
    shared_folder.write("test_mine.py", TESTS)
    args = ["--et-report-dir=run", "--et-no-rerun", "--junitxml=junit.xml"]
    return shared_folder.run("pytest", "--flow", "xnnpack", *args)


def test_every_test_and_call_is_accounted_for(shared_folder, first):
    assert first.returncode == 1, first.stdout
    assert {case.removeprefix("test_mine.py::"): r["verdict"] for case, r in shared_folder.results().items()} == {
        "sine": "pass",
        "test_linear[2]": "pass",
        "test_linear[3]": "pass",
        "test_two_calls": "invalid",
        "test_two_calls#2": "pass",
        "test_undelegated": "fallback",
        "test_forgets_to_run": "invalid",
        "test_skipped": "unsupported",
        "test_raises[<script>|=1+1]": "invalid",
    }
    assert "3 failed, 3 passed, 1 skipped, 1 fallback" in first.stdout


def test_the_run_describes_itself_and_writes_its_tables(shared_folder, first):
    info = shared_folder.info()
    assert info["complete"] and len(info["plan"]["xnnpack"]) == 8 and "lazy_codegen" in info["shortcuts"]
    assert {"executorch", "torch", "torchao", "etsuite", "python"} <= set(info["packages"])
    for table in ("verdicts", "operators", "accuracy", "delegation"):
        assert "xnnpack" in (shared_folder.path / "run" / f"{table}.csv").read_text()


def test_a_failure_prints_its_cause_and_no_traceback_of_ours(first):
    head = r"invalid at reference in Linear\.forward, linear\.py:\d+: test_mine\.py::test_two_calls on xnnpack"
    assert re.search(head, first.stdout)
    assert "repeat: pytest 'test_mine.py::test_two_calls[xnnpack]' --flow xnnpack" in first.stdout
    assert "stages.py" not in first.stdout


def test_junit_shows_only_a_pass_as_passed_and_keeps_text_as_text(shared_folder, first):
    cases = {
        case.get("name"): [child.tag for child in case]
        for case in ET.parse(shared_folder.path / "junit.xml").iter("testcase")
    }
    assert cases["test_linear[2-xnnpack]"] == []
    assert cases["test_undelegated[xnnpack]"] == ["skipped"]
    assert cases["test_raises[<script>|=1+1-xnnpack]"] == ["failure"]


def test_the_printed_command_repeats_the_same_program(shared_folder, first):
    before = shared_folder.results()["test_mine.py::test_linear[3]"]
    done = shared_folder.run(*shlex.split(before["command"]), "--et-report-dir=again", "-p", "no:cacheprovider")
    assert done.returncode == 0, done.stdout
    assert [result["pte_sha256"] for result in shared_folder.results("again").values()] == [before["pte_sha256"]]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["-m", "wavy"], ["sine[xnnpack]"]),
        (["-k", "rare", "--et-tier", "full"], ["rare[1-xnnpack]"]),
        (["test_mine.py::rare[1-xnnpack]"], ["rare[1-xnnpack]"]),
        (["--lf", "-k", "not raises"], ["test_two_calls[xnnpack]", "test_forgets_to_run[xnnpack]"]),
    ],
)
def test_selection(shared_folder, first, args, expected):
    listed = shared_folder.run("pytest", "--flow", "xnnpack", "--collect-only", "-q", *args).stdout
    assert [line.partition("::")[2] for line in listed.splitlines() if "::" in line] == expected


def test_a_baseline_foresees_failures_and_notices_a_lost_delegation(shared_folder, first):
    shared_folder.write(
        "conftest.py",
        """
        from etsuite import TestFlow
        def pytest_etsuite_flows():
            return TestFlow("idle", backend="idle", partitioner=list)
        """,
    )
    entry = '[[expect]]\nflow = "idle"\nverdict = "{}"\nstage = "reference"\ncases = ["{}"]\n'
    shared_folder.write(
        "known.toml", entry.format("pass", "sine") + entry.format("invalid", "test_mine.py::test_two_calls")
    )
    args = ["--et-baseline=known.toml", "--et-report-dir=idle", "--et-no-rerun", "-p", "no:cacheprovider"]
    done = shared_folder.run("pytest", "--flow", "idle", "-k", "sine or two_calls or linear", *args)
    assert done.returncode == 1 and "1 failed" in done.stdout and "1 xfailed" in done.stdout, done.stdout
    assert "lost delegation" in done.stdout and "DELEGATED NOTHING" in done.stdout
    assert "pass" not in {result["verdict"] for result in shared_folder.results("idle").values()}


def test_built_in_cases_run_beside_a_models_package_of_the_users(folder):
    folder.write("models/__init__.py", "raise ImportError('the wrong models')")
    done = folder.run("etsuite", "run", "--flow", "PORTABLE", "models/tiny.py::tiny_convnet", "--et-report-dir", "run")
    assert done.returncode == 0, done.stdout
    assert [(r["case"], r["verdict"]) for r in folder.results().values()] == [("tiny_convnet[static]", "pass")]


def test_the_time_leaves_cases_out_and_the_run_is_complete(folder):
    folder.write(
        "test_many.py",
        """
        import time
        import torch
        from etsuite import Case, Cases, Subject

        def build():
            time.sleep(2)
            return Subject(torch.nn.Tanh(), [(torch.randn(3),)])

        cases = Cases(lambda: (Case(f"tanh[{number}]", build) for number in range(200)))
        """,
    )
    done = folder.pytest("test_many.py", "--flow", "portable", "--et-minutes", "0.15", "--et-report-dir", "run")
    ran, info = folder.results(), folder.info()
    assert done.returncode == 0 and f"{len(ran)} of the 200 selected cases ran" in done.stdout
    assert info["complete"] and sorted(info["plan"]["portable"]) == sorted(ran) and info["left_out"] == 200 - len(ran)
    assert {f"tanh[{number}]" for number in range(200)} <= {*ran, *info["deselected"]}
