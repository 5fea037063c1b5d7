import socket
import subprocess
import sys

import pytest

from etsuite.reports.results.record import Result, RunInfo
from etsuite.reports.store.folder import RunWriter

CASES = """
    import torch
    from etsuite import Case, Cases, Subject

    def linear(width):
        return Case(f"linear[{width}]", lambda: Subject(torch.nn.Linear(width, 2), [(torch.randn(1, max(width, 2)),)]))

    widths = Cases(lambda: map(linear, range(1, 7)))
"""
SERVER = """
import socket, sys
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
socketserver.startserver(socket.socket(fileno=int(sys.argv[1])))
"""
ARGS = ["--flow", "portable", "--et-no-rerun"]


def outcomes(results):
    return {case: (result["verdict"], result["pte_sha256"]) for case, result in results.items()}


@pytest.fixture(scope="module")
def whole(shared_folder):
    shared_folder.write("test_cases.py", CASES)
    shared_folder.run("pytest", *ARGS, "--et-report-dir=whole")
    found = outcomes(shared_folder.results("whole"))
    assert [verdict for verdict, _ in found.values()] == ["invalid"] + ["pass"] * 5
    return found


def test_three_shards_merge_into_the_whole_run(shared_folder, whole):
    for index in (1, 2, 3):
        shared_folder.run("pytest", *ARGS, f"--et-shard={index}/3", f"--et-report-dir=shard{index}")
        assert len(shared_folder.results(f"shard{index}")) == 2
    partial = shared_folder.run("etsuite", "merge", "shard1", "shard3", "--out", "merged")
    assert partial.returncode == 4 and "shard 2/3" in partial.stdout
    assert shared_folder.run("etsuite", "merge", "shard1", "shard2", "shard3", "--out", "merged").returncode == 0
    assert outcomes(shared_folder.results("merged")) == whole


def test_shards_are_balanced_by_known_durations(shared_folder, whole):
    writer = RunWriter(shared_folder.path / "timed", RunInfo())
    for case in whole:
        writer.add(Result(case=case, flow="portable", verdict="pass", seconds=9.0 if case == "linear[4]" else 1.0))
    writer.finish()
    listed = shared_folder.run("pytest", *ARGS, "--et-shard=1/2", "--et-durations=timed", "--collect-only", "-q")
    assert [line for line in listed.stdout.splitlines() if "::" in line] == ["test_cases.py::linear[4-portable]"]


def test_a_remote_worker_needs_no_shared_folder(shared_folder, whole, folder):
    folder.write("test_cases.py", CASES)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", SERVER, str(listener.fileno())]
        server = subprocess.Popen(command, cwd=folder.path, pass_fds=[listener.fileno()])
        try:
            remote = ["-d", "--tx", f"socket=127.0.0.1:{listener.getsockname()[1]}//chdir={folder.path}"]
            done = shared_folder.run("pytest", *ARGS, *remote, "--et-report-dir=remote", "--et-baseline=whole")
        finally:
            server.kill()
            server.wait()
    assert done.returncode == 0, done.stdout
    assert outcomes(shared_folder.results("remote")) == whole
    assert not list(folder.path.rglob("*.json*"))
