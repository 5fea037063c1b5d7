"""Runs that end badly keep their results, and never pass for whole ones."""

import json
import time

import pytest

# A call that gives a result at once, with no wait for a worker: a lock cannot be sent to one.
HEAD = """
    import os, pathlib, pytest, signal, threading, time

    pytestmark = pytest.mark.xfail

    def call(runner):
        runner.lower_and_run_model(threading.Lock(), ())

    def test_first(test_runner):
        call(test_runner)
"""
ARGS = ["--flow", "portable", "--et-no-rerun", "--et-report-dir=run"]


def write_test(folder, *statements):
    folder.write("test_it.py", f"{HEAD}\n    def test_second(test_runner):\n        {'; '.join(statements)}\n")


def verdicts(folder):
    return {case.partition("::")[2]: result["verdict"] for case, result in folder.results().items()}


def test_a_second_ctrl_c_deletes_nothing(folder):
    write_test(folder, "raise KeyboardInterrupt")
    folder.write(
        "conftest.py",
        """
        from etsuite.reports.store.folder import RunWriter
        def interrupted(*args, **kwargs):
            raise KeyboardInterrupt
        RunWriter.finish = interrupted
        """,
    )
    assert folder.pytest(*ARGS).returncode != 0
    assert verdicts(folder)["test_first"] == "invalid" and not folder.info()["complete"]


def test_a_full_disk_stops_the_run_and_deletes_nothing(folder):
    size = "os.path.getsize('run/results.jsonl') + 10"
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, resource.RLIM_INFINITY))"
    write_test(folder, "import resource", limit, "call(test_runner)")
    done = folder.run("pytest", *ARGS, "-p", "no:cacheprovider")
    assert done.returncode == 2 and "--et-resume" in done.stdout and "INTERNALERROR" not in done.stdout, done.stdout
    assert "test_first" in (folder.path / "run/results.jsonl").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("ending", "parallel"), [("pytest.exit('done', returncode=0)", []), ("os.kill(os.getpid(), 9)", ["-n", "1"])]
)
def test_a_test_that_ends_between_two_calls_leaves_the_run_incomplete(folder, ending, parallel):
    write_test(folder, "call(test_runner)", "time.sleep(0.2)", ending, "call(test_runner)")
    done = folder.pytest(*ARGS, *parallel, *(["--max-worker-restart=0"] if parallel else []))
    assert done.returncode == (1 if parallel else 2), done.stdout
    assert verdicts(folder) == {"test_first": "invalid", "test_second": "invalid", "test_second#2": "not_run"}
    assert not folder.info()["complete"]


def test_a_file_that_fails_to_import_leaves_the_run_incomplete(folder):
    folder.write("test_it.py", HEAD)
    folder.write("test_broken.py", "import no_such_package")
    assert folder.pytest(*ARGS, "--continue-on-collection-errors").returncode == 1
    assert verdicts(folder) == {"test_first": "invalid"} and not folder.info()["complete"]


def test_an_empty_shard_is_a_run_that_merges(folder):
    folder.write("test_it.py", HEAD)
    for index in (1, 2):
        done = folder.pytest(*ARGS, f"--et-shard={index}/2", f"--et-report-dir=shard{index}")
        assert done.returncode == 0, done.stdout
    assert folder.run("etsuite", "merge", "shard1", "shard2", "--out", "run").returncode == 0
    assert verdicts(folder) == {"test_first": "invalid"} and folder.info()["complete"]


def test_a_run_is_resumed_only_once_it_has_ended_and_wherever_its_folder_is(folder, tmp_path_factory):
    wait = "[time.sleep(0.05) for _ in iter(pathlib.Path('go').exists, True)]"
    write_test(folder, "pathlib.Path('waiting').touch()", wait, "call(test_runner)")
    folder.write("test_plain.py", "def test_plain(): pass")
    run = tmp_path_factory.mktemp("elsewhere") / "run"  # once it exists, pytest takes it for a path to test
    args = ["--flow", "portable", "--et-no-rerun", "--et-report-dir", str(run)]
    with folder.start("pytest", *args) as process:
        try:
            while not (folder.path / "waiting").exists():
                assert process.poll() is None
                time.sleep(0.05)
            early = folder.pytest(*args, "--et-resume", "-k", "first")
        finally:
            process.kill()
    assert early.returncode == 4 and "still going" in early.stdout
    (folder.path / "go").touch()
    done = folder.pytest(*args, "--et-resume")
    assert done.returncode == 0 and json.loads((run / "run.json").read_text())["complete"], done.stdout


def test_an_id_does_not_depend_on_what_else_is_collected(folder):
    folder.write("a/test_it.py", HEAD + "    def test_only_here(test_runner): call(test_runner)")
    folder.write("b/test_it.py", HEAD)
    folder.pytest(*ARGS, "--import-mode=importlib", "--et-report-dir=both")
    folder.pytest(*ARGS, "a", "-k", "not only_here")
    both = ["a/test_it.py::test_first", "test_it.py::test_only_here", "b/test_it.py::test_first"]
    assert (list(folder.results("both")), list(folder.results())) == (both, both[:1])
    assert (folder.info("both")["narrowed_by"], folder.info()["narrowed_by"]) == ([], ["a"])
    assert folder.info()["deselected"] == ["test_it.py::test_only_here", "opinfo.*"]


def test_a_baseline_that_matches_nothing_is_said(folder):
    folder.write("test_it.py", HEAD)
    folder.write("known.toml", '[[expect]]\nflow = "other"\nverdict = "pass"\ncases = ["add"]\n')
    assert "MATCHES NOTHING on portable" in folder.pytest(*ARGS, "--et-baseline=known.toml").stdout
