"""`etsuite watch` on a copy of XNNPACK's backend, in an ExecuTorch that calls itself 1.7.0a0."""

import contextlib
import importlib.metadata
import os
import shutil
import signal
import threading

import pytest
from packaging.requirements import Requirement

from etsuite import shortcuts
from etsuite.flows._common import executorch_path
from etsuite.plugin import provenance
from etsuite.plugin.recording import baseline_for

FUSION = "executorch/backends/xnnpack/_passes/fuse_activation_pass.py"
TESTS = """\
import torch

def test_fused(test_runner):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    test_runner.lower_and_run_model(model, (torch.randn(4, 8),))

def test_other(test_runner):
    test_runner.lower_and_run_model(torch.nn.Sigmoid(), (torch.randn(4),))
"""


@pytest.fixture
def checkout(tmp_path):
    """Links to the installed folders, as an editable ExecuTorch has, but for what the test edits."""
    backends = tmp_path / "executorch/backends"
    shutil.copytree(executorch_path("backends/xnnpack"), backends / "xnnpack")
    for path in executorch_path("backends").iterdir():
        if path.name not in ("xnnpack", "__pycache__"):
            (backends / path.name).symlink_to(path)
    shutil.copytree(executorch_path("runtime"), tmp_path / "executorch/runtime")
    (tmp_path / "executorch-1.7.0a0.dist-info").mkdir()
    (tmp_path / "executorch-1.7.0a0.dist-info/METADATA").write_text("Name: executorch\nVersion: 1.7.0a0\n")
    (tmp_path / "test_model.py").write_text(TESTS)
    return tmp_path


def save(path, old, new):
    """Within the second of the last save. With the same size too, Python would trust the old .pyc."""
    text, before = path.read_text(), path.stat().st_mtime_ns
    assert old in text
    draft = path.with_name(".draft")
    draft.write_text(text.replace(old, new))
    os.utime(draft, ns=(before + 1000, before + 1000))
    draft.replace(path)


@contextlib.contextmanager
def watching(checkout, etsuite):
    """Gives the command's process, and a function that reads what it prints up to a text."""
    watch = etsuite(checkout, "watch", "--flow", "xnnpack", "test_model.py", "-v")
    limit = threading.Timer(900, watch.kill)
    limit.start()

    def read_until(text="Waiting for a save"):
        seen = ""
        while text not in seen:
            line = watch.stdout.readline()
            assert line, seen
            seen += line
        return seen

    try:
        yield watch, read_until
    finally:
        limit.cancel()
        watch.terminate()
        watch.communicate()


def test_a_case_that_fails_in_the_first_run_stays_red(checkout, etsuite):
    fusion = checkout / FUSION
    save(fusion, "output_min = 0\n", "output_min = 1\n")
    with watching(checkout, etsuite) as (_, read_until):
        assert "watch: FAILED" in read_until()
        save(fusion, "output_min = 1\n", "output_min = 1  # a comment\n")
        said = read_until()
        assert "test_fused[xnnpack] FAILED" in said
        assert "watch: FAILED" in said


def test_each_save_is_tested_afresh(checkout, etsuite):
    fusion = checkout / FUSION
    with watching(checkout, etsuite) as (watch, read_until):
        said = read_until()
        assert "2 passed" in said
        assert "executorch 1.7.0a0 is untested" in said

        save(fusion, "output_min = 0\n", "output_min = 1\n")
        said = read_until()
        assert "1 of 2 cases on xnnpack" in said
        assert "test_fused[xnnpack] FAILED" in said

        save(fusion, "output_min = 1\n", "output_min = 2\n")
        read_until("is reached by 1 case")
        save(fusion, "output_min = 2\n", "output_min = 0\n")
        said = read_until()
        assert "its verdicts do not count" in said
        assert "1 case: failed after the last save" in said
        assert "test_fused[xnnpack] PASSED" in said
        assert "restarting" not in said

        os.utime(checkout / "executorch/runtime/__init__.py")
        said = read_until()
        assert "restarting, since __init__.py" in said
        assert "no case is selected, since no change can affect one" in said
        assert "watch: nothing unexpected" in said

        watch.send_signal(signal.SIGINT)
        assert watch.wait(60) == 2


def test_a_later_executorch_is_accepted(monkeypatch, registry):
    later = "1.7.0a0+4776f71"
    wanted = [r for r in map(Requirement, importlib.metadata.requires("etsuite")) if r.name == "executorch"]
    assert any(requirement.marker is None for requirement in wanted)
    assert [str(r) for r in wanted if not r.specifier.contains(later, prereleases=True)] == []

    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: later if name == "executorch" else installed(name))
    (note,) = provenance.version_notes(stock=False, quantized=False)
    assert note.startswith(f"executorch {later} is untested")
    baseline = baseline_for(None, [registry.flows["xnnpack"]])
    assert baseline.notes == [f"xnnpack: no expectations for executorch {later}; using those for 1.6.0"]
    assert baseline.lists("xnnpack", "addmm[alpha=2.0]")


def test_the_header_names_the_shortcuts_that_an_untested_torch_turns_off(monkeypatch):
    assert provenance.version_notes(stock=False, quantized=False) == []
    monkeypatch.setitem(provenance.TESTED, "torch", ("1.0",))
    monkeypatch.setitem(shortcuts.KNOWN, "lazy_codegen", ("another",))
    untested, off = provenance.version_notes(stock=False, quantized=False)
    assert untested.endswith("is untested; etsuite is tested with 1.0")
    assert off.endswith("has changed: lazy_codegen")
