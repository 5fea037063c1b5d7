import json
import os
import subprocess

import pytest

FLOW = "from etsuite import TestFlow, needs_module\n"
ODD_FLOWS = """
ENV = TestFlow("env", backend="b", env=lambda: {}["SDK"])
TOOLS = TestFlow("tools", backend="b", tools=lambda: {"compiler": 3})
LIBRARY = TestFlow("library", backend="b", env=lambda: {"LD_LIBRARY_PATH": "/sdk/lib"})
"""


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--flow", "xnpack"], "Did you mean xnnpack?"),
        (["--flow", "nothing_*"], "no such flow"),
        (["--flow", ""], "--flow needs a name"),
        (["--flow", "absent.py:FLOW"], "absent.py: no such file"),
        (["--flow", "needy.py:FLOW"], "needs the package no_such_sdk. To fix: install the SDK"),
        (["--flow", "needy.py:FLOV"], "Did you mean FLOW?"),
        (["--flow", "twin.py:FLOW"], "two flows are named xnnpack"),
        (["--flow", "exits.py:FLOW"], "exits.py failed to import: it called sys.exit(0)"),
        (["--flow", "odd.py:ENV"], "env= of the flow env failed: KeyError: 'SDK'"),
        (["--flow", "odd.py:TOOLS"], "tools= of the flow tools must return a dict of strings"),
        (["--flow", "odd.py:LIBRARY", "--et-in-process"], "To fix: export LD_LIBRARY_PATH=/sdk/lib"),
        (["--flow", "portable", "--et-in-process", "--et-timeout=5"], "--et-timeout limits a worker"),
        (["--flow", "portable", "--et-report-dir=needy.py/run"], "cannot be written"),
        (["--flow", "portable", "--et-baseline=absent.toml"], "absent.toml: No such file"),
        (["--flow", "portable", "--et-shard", "0/3"], "from 1 to N"),
        (["--flow", "portable", "--et-timeout", "0"], "above 0"),
        (["--flow", "portable", "--et-resume"], "needs --et-report-dir"),
        (["--flow", "portable", "--et-op", "softmux"], "Did you mean softmax?"),
        ([], "needs --flow"),
    ],
)
def test_wrong_usage_exits_4_with_the_cause_and_leaves_nothing(folder, args, message):
    needs = "[needs_module('no_such_sdk', 'install the SDK')]"
    folder.write("needy.py", f"{FLOW}FLOW = TestFlow('needy', backend='b', requires={needs})")
    folder.write("twin.py", f"{FLOW}FLOW = TestFlow('xnnpack', backend='b')")
    folder.write("exits.py", "import sys; sys.exit(0)")
    folder.write("odd.py", FLOW + ODD_FLOWS)
    done = folder.run("etsuite", "run", *args)
    assert done.returncode == 4, done.stdout
    assert message in done.stdout
    assert "Traceback" not in done.stdout
    assert not (folder.path / "etsuite-runs").exists()


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("model.py", "etsuite check model.py:build"),
        ("model.py", "etsuite reduce model.py:build"),
        ("conftest.py", "etsuite check model.py:build"),
        ("conftest.py", "pytest"),
    ],
)
def test_a_file_that_exits_on_import_is_no_success(folder, file, command):
    folder.write(file, "import sys\ndef pytest_etsuite_flows(): return []\nsys.exit(0)")
    done = folder.run(*command.split(), "--flow", "portable")
    assert done.returncode == 4 and f"{file} failed to import: it called sys.exit(0)" in done.stdout


def test_doctor_and_flows_name_a_flow_whose_env_raises(folder):
    folder.write("conftest.py", f"{FLOW}{ODD_FLOWS}print('hello')\ndef pytest_etsuite_flows(): return ENV")
    rows = json.loads(folder.run("etsuite", "flows", "--json", stderr=subprocess.DEVNULL).stdout)
    assert [row["status"] for row in rows if row["name"] == "env"] == ["broken"]
    done = folder.run("etsuite", "doctor", "--flow", "env")
    assert done.returncode == 1 and "env= of the flow env failed" in done.stdout


def test_reduce_finds_the_flows_of_a_conftest(folder):
    folder.write("conftest.py", f"{FLOW}def pytest_etsuite_flows(): return TestFlow('hooked', backend='b')")
    assert "absent.pt2: no such file" in folder.run("etsuite", "reduce", "absent.pt2", "--flow", "hooked").stdout


def test_an_earlier_run_is_never_overwritten(folder):
    folder.write("run/run.json", "precious")
    done = folder.run("etsuite", "run", "--flow", "portable", "--et-report-dir", "run")
    assert done.returncode == 4 and "already holds a run" in done.stdout
    assert (folder.path / "run/run.json").read_text() == "precious"


def test_a_flow_with_nothing_to_run_is_refused(folder):
    folder.write("test_plain.py", "def test_plain(): assert 1 + 1 == 2")
    done = folder.run("pytest", "--flow", "portable")
    assert done.returncode == 4 and "nothing to run" in done.stdout


def test_without_a_flow_the_plugin_does_nothing(folder):
    folder.write("test_plain.py", "import sys\ndef test_plain(): assert 'torch' not in sys.modules")
    done = folder.run("pytest", "-p", "no:cacheprovider")
    assert done.returncode == 0, done.stdout
    assert {path.name for path in folder.path.iterdir()} <= {"test_plain.py", "__pycache__"}


@pytest.mark.parametrize("command", ["--help", "flows"])
def test_listing_commands_import_no_torch(folder, command):
    done = folder.run("etsuite", command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stdout.splitlines() if line.startswith("import time")}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "executorch"}


def test_flows_lists_a_broken_plugin_and_the_flows_of_a_conftest(folder):
    folder.write("vendor-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: vendor\nVersion: 1\n")
    folder.write("vendor-1.dist-info/entry_points.txt", "[etsuite.flows]\nvendor = vendor_flows:FLOWS\n")
    folder.write("vendor_flows.py", "raise OSError('no licence file')")
    folder.write("conftest.py", f"{FLOW}def pytest_etsuite_flows(): return TestFlow('hooked', backend='b')")
    done = folder.run("etsuite", "flows", "--json", env=os.environ | {"PYTHONPATH": str(folder.path)})
    rows = {row["name"]: row for row in json.loads(done.stdout)}
    assert rows["vendor"]["status"] == "broken" and "no licence file" in rows["vendor"]["problems"][0]
    assert rows["portable"]["status"] == rows["hooked"]["status"] == "ready"
    assert len(rows) >= 24


def test_an_unknown_command_or_option_exits_4(folder):
    assert folder.run("etsuite", "rnu").returncode == folder.run("etsuite", "check", "--nope").returncode == 4
