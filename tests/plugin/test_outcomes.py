"""How verdicts show in pytest, with a worker and without one."""

import re
import xml.etree.ElementTree as ET

import pytest

BACKEND = """
    from executorch.exir.pass_base import ExportPass

    class Clumsy(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            secret = 6 * 7
            return args[secret]
"""
HEAD = """
    import os, pytest, torch
    from unittest import mock
    from etsuite import Stop
    import backend

    def linear(runner):
        return runner.pipeline(torch.nn.Linear(4, 4), (torch.randn(2, 4),))

    def ending(runner, verdict):
        def stop(trial):
            raise Stop(verdict, "as planted")
        return linear(runner).replace("reference", stop).run()

    def clumsy(trial):
        from executorch.exir import to_edge
        to_edge(trial.program).transform([backend.Clumsy()])

    def test_error(test_runner):
        linear(test_runner).replace("lower", clumsy).run()

    def test_monkeypatch(test_runner, monkeypatch):
        monkeypatch.setattr("executorch.exir.EdgeProgramManager.to_executorch", lambda *args, **kwargs: 1 / 0)
        linear(test_runner).run()
"""
TESTS = """
    def test_then_skip(test_runner):
        ending(test_runner, "mismatch")
        pytest.skip("enough")

    def test_then_xfail(test_runner):
        ending(test_runner, "mismatch")
        pytest.xfail("enough")

    def test_then_assert(test_runner):
        assert ending(test_runner, "mismatch").verdict == "pass"

    @pytest.fixture
    def afterwards(test_runner):
        yield
        ending(test_runner, "mismatch")

    def test_teardown(test_runner, afterwards):
        linear(test_runner).run()

    @pytest.mark.xfail(reason="known")
    def test_marked(test_runner):
        ending(test_runner, "mismatch")

    @pytest.mark.xfail(reason="known")
    def test_marked_suite_fault(test_runner):
        def fault(trial):
            trial.result.suite_fault = True
            raise Stop("error", "as planted")
        linear(test_runner).replace("reference", fault).run()

    attempts = []

    @pytest.mark.flaky(reruns=1)
    def test_retried(test_runner):
        attempts.append(None)
        if len(attempts) == 1:
            ending(test_runner, "mismatch")
            ending(test_runner, "mismatch")
        else:
            linear(test_runner).run()

    def test_in_float(test_runner):
        class Negate(torch.nn.Module):
            def forward(self, x):
                return -x
        test_runner.lower_and_run_model(Negate(), (torch.randn(2, 4),))

    def test_unplugged(test_runner):
        ending(test_runner, "lowered")

    def test_skipped(test_runner):
        pytest.importorskip("no_such_package")

    def test_mock(test_runner):
        with mock.patch.object(backend.Clumsy, "call_operator"):
            ending(test_runner, "unsupported")

    def test_harmless_patches(test_runner, monkeypatch):
        monkeypatch.setenv("SOME", "thing")
        monkeypatch.setattr(torch.nn.ReLU(), "inplace", True)
        with mock.patch.object(backend.Clumsy, "call_operator"):
            pass
        ending(test_runner, "unsupported")
"""
FLOW = "xnnpack_static_int8_per_channel"
BASELINE = f'[[expect]]\nflow = "{FLOW}"\nverdict = "pass"\ncases = ["test_it.py::test_unplugged"]\n'


@pytest.fixture(scope="module")
def done(shared_folder):
    shared_folder.write("backend.py", BACKEND)
    shared_folder.write("test_it.py", HEAD + TESTS)
    shared_folder.write("known.toml", BASELINE)
    args = ["--et-report-dir=run", "--et-no-rerun", "--et-baseline=known.toml", "--junitxml=junit.xml", "-v"]
    return shared_folder.pytest("--flow", FLOW, *args)


@pytest.fixture(scope="module")
def junit(shared_folder, done):
    """Each test's elements, by their tags."""
    found = {}
    for case in ET.parse(shared_folder.path / "junit.xml").iter("testcase"):
        found[case.get("name").partition("[")[0]] = {child.tag: child for child in case}
    return found


@pytest.fixture(scope="module")
def results(shared_folder, done):
    return {case.partition("::")[2]: result for case, result in shared_folder.results().items()}


@pytest.mark.parametrize(
    ("test", "tag"),
    [("then_skip", "failure"), ("then_xfail", "failure"), ("then_assert", "failure"), ("teardown", "error")],
)
def test_nothing_that_follows_a_mismatch_hides_it(junit, test, tag):
    assert list(junit[f"test_{test}"]) == [tag]
    assert "mismatch at reference" in junit[f"test_{test}"][tag].text


def test_an_xfail_mark_excuses_the_backend_but_not_the_suite(junit, results):
    assert (list(junit["test_marked"]), results["test_marked"]["expected"]) == (["skipped"], True)
    assert list(junit["test_marked_suite_fault"]) == ["failure"] and not results["test_marked_suite_fault"]["expected"]


def test_an_error_shows_the_frames_of_the_backend(junit, results):
    text = junit["test_error"]["failure"].text
    assert text.startswith("error at lower in Clumsy, backend.py:7") and "return args[secret]" in text
    assert "execute.py" in results["test_error"]["traceback"] and "execute.py" not in text


def test_a_retry_starts_clean(junit, results):
    assert {case: r["verdict"] for case, r in results.items() if "retried" in case} == {"test_retried": "pass"}
    assert junit["test_retried"] == {}


def test_a_pass_in_float_is_counted_apart(done, junit):
    assert re.search(r"test_in_float\S+ LEFT IN FLOAT", done.stdout)
    assert "1 left in float" in done.stdout.splitlines()[-1]
    assert [entry.get("name") for entry in junit["test_in_float"]["properties"]] == ["etsuite_left_in_float"]


def test_a_case_that_the_baseline_executed_fails_if_it_is_only_lowered(junit):
    assert "no longer executed" in junit["test_unplugged"]["failure"].text


def test_a_skipped_test_is_not_checked(results):
    assert (results["test_skipped"]["verdict"], results["test_skipped"]["skipped"]) == ("unsupported", True)


def test_a_patch_that_the_worker_cannot_see_gets_a_warning(done, results):
    warned = re.findall(r"Warning: The test's patch of (\S+) does not reach .* --et-in-process", done.stdout)
    assert warned == [
        "executorch.exir.program._program.EdgeProgramManager.to_executorch",
        "backend.Clumsy.call_operator",
    ]
    assert "to_executorch" in results["test_monkeypatch"]["unchecked"][-1]


def test_in_process_lets_patches_and_the_debugger_reach_the_backend(results, folder):
    folder.write("backend.py", BACKEND)
    folder.write("test_it.py", HEAD)
    folder.write("keys", "p f'the secret is {secret}'\ncontinue\ncontinue\n")
    with open(folder.path / "keys") as keys:
        args = ["--flow", FLOW, "--et-in-process", "--pdb", "-Werror::DeprecationWarning", "--et-report-dir=run"]
        done = folder.run("pytest", *args, stdin=keys)
    assert done.returncode == 1 and "no time or memory limit" in done.stdout
    assert "the secret is 42" in done.stdout, done.stdout
    patched = folder.results()["test_it.py::test_monkeypatch"]
    assert (patched["verdict"], results["test_monkeypatch"]["verdict"]) == ("error", "pass")
    assert "ZeroDivisionError" in patched["message"] and "does not reach" not in done.stdout
