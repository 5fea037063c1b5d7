"""A user's file cannot end a command with status 0, by any of the ways that raise nothing."""

import pytest

ENDINGS = {
    "os._exit(0)": "os._exit(0)",
    "os._exit(256)": "os._exit(256)",
    "ctypes.CDLL(None).exit(0)": "exit() in native code",
    "os.execlp('true', 'true')": "os.exec on true",
}
HEAD = "import atexit, ctypes, os, sys\n"


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_way_to_end_the_process_is_named_with_its_line(folder, ending):
    folder.write("mine.py", HEAD + ending)
    done = folder.run("etsuite", "flows", "mine.py:FLOW")
    assert done.returncode == 4
    assert f"mine.py:2 called {ENDINGS[ending]} before etsuite had finished" in done.stdout


def test_a_models_file_cannot_end_check(folder):
    folder.write("model.py", HEAD + "os._exit(0)")
    assert folder.run("etsuite", "check", "model.py:build", "--flow", "portable").returncode == 4


@pytest.mark.parametrize("file", ["conftest.py", "test_mine.py"])
def test_a_file_that_pytest_imports_cannot_end_it(folder, file):
    folder.write(file, HEAD + "os._exit(0)")
    done = folder.pytest("--flow", "portable", "--collect-only")
    assert done.returncode == 4
    assert f"{file}:2 called os._exit(0)" in done.stdout


def test_a_function_that_runs_at_exit_cannot_undo_a_failure(folder):
    folder.write("mine.py", HEAD + "atexit.register(os._exit, 0)")
    assert folder.run("etsuite", "flows", "mine.py:ABSENT").returncode == 4


def test_a_fork_may_end_and_the_command_may_restart_itself(folder):
    folder.write(
        "mine.py",
        """
        import os, sys
        from etsuite import TestFlow
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        if "RESTARTED" not in os.environ:
            os.environ["RESTARTED"] = "1"
            os.execv(sys.executable, [sys.executable, *sys.argv])
        FLOW = TestFlow("mine", backend="mine")
        """,
    )
    done = folder.run("etsuite", "flows", "mine.py:FLOW")
    assert (done.returncode, done.stdout.split()[:2]) == (0, ["mine", "ready"])
