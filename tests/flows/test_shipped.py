"""A .pte that someone else built."""

import pytest
import torch

from etsuite.cli.shipped import require_program
from etsuite.flow.registry import UsageError
from etsuite.pipeline.shipped import shipped_stages


def model(shape=(4, 64), bias=0.0):
    torch.manual_seed(1)
    module = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Softplus())
    module[0].bias.data += bias
    return module, (torch.randn(shape),)


@pytest.fixture(scope="module")
def built(run, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("xnnpack", "xnnpack_external_weights")}
    folders["xnnpack_static_int8"] = tmp_path_factory.mktemp("int8")
    for flow, folder in folders.items():

        def keep(trial, folder=folder):
            (folder / "model.pte").write_bytes(trial.pte)
            for path in trial.workdir.glob("*.ptd"):
                (folder / "model.ptd").write_bytes(path.read_bytes())
            return {}

        assert run(flow, model, probe=keep).verdict == "pass"
    return {flow: folder / "model.pte" for flow, folder in folders.items()}


def test_it_is_described_run_and_judged(run, built):
    pte = built["xnnpack"]
    result = run("xnnpack", model, stages=shipped_stages(pte, None))
    assert (result.verdict, result.backends, result.pte_bytes) == ("pass", ["XnnpackBackend"], pte.stat().st_size)
    assert result.cpu_ops and not result.unchecked
    assert run("xnnpack", lambda: model(bias=0.1), stages=shipped_stages(pte, None)).verdict == "mismatch"


def test_without_the_quantized_graph_it_says_which_question_was_not_asked(run, built):
    stages = shipped_stages(built["xnnpack_static_int8"], None)
    result = run("xnnpack_static_int8", model, stages=stages)
    assert result.verdict == "pass" and "could not be asked" in result.unchecked[0]
    assert run("xnnpack_static_int8", lambda: model(bias=2.0), stages=stages).verdict == "mismatch"


def test_its_weights_are_found_beside_it_and_missed_by_name(run, built):
    pte = built["xnnpack_external_weights"]
    assert run("xnnpack", model, stages=shipped_stages(pte, require_program(pte, None))).verdict == "pass"
    result = run("xnnpack", model, stages=shipped_stages(pte, None))
    assert result.fails_run and "keeps its weights in a .ptd file" in result.message


def test_inputs_that_do_not_fit_are_named(run, built):
    result = run("xnnpack", lambda: model((5, 64)), stages=shipped_stages(built["xnnpack"], None))
    assert result.fails_run
    assert (
        result.message == "input 0 of model.pte is torch.float32 [4, 64], and the reference gives torch.float32 [5, 64]"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-1], "is cut short"),
        (lambda whole: whole[:20], "is cut short"),
        (lambda whole: b"", "is empty"),
        (lambda whole: b"PK\x03\x04 a zip file, such as a .pt2", "is not a .pte file"),
    ],
)
def test_a_damaged_file_is_refused_before_any_worker_starts(built, tmp_path, damage, message):
    (path := tmp_path / "model.pte").write_bytes(damage(built["xnnpack"].read_bytes()))
    with pytest.raises(UsageError, match=message):
        require_program(path, None)
