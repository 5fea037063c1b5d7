import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from etsuite import Culprit, ReportError, Result, load_results

FORMATS = Path(__file__).with_name("formats")


def test_each_result_is_a_row_that_names_its_run(result, store):
    first = store([result("add[a]", snr_db=40.5), result("add[b]", "mismatch")], seed=7)
    second = store([result("add[a]", seed=3, quantized_ops=0, float_ops=1)])
    frame = load_results(first.folder, str(second.folder))
    assert frame[["run", "case", "verdict", "seed", "fails_run", "left_in_float"]].to_numpy().tolist() == [
        [str(first.folder), "add[a]", "pass", 7, False, False],
        [str(first.folder), "add[b]", "mismatch", 7, True, False],
        [str(second.folder), "add[a]", "pass", 3, False, True],
    ]
    assert (frame.index.tolist(), frame.snr_db.dropna().to_dict()) == ([0, 1, 2], {0: 40.5})


def test_every_field_is_a_column_of_plain_data_and_so_is_every_metric(result, store):
    culprit = Culprit("Fuse", "npu/fuse.py", 3, True)
    run = store([result("a", "error", culprit=culprit, metrics={"cycles": 9, "accuracy": 0.5}), result("b")])
    frame = load_results(run.folder)
    fields = [name for name in Result.__struct_fields__ if name != "metrics"]
    assert list(frame) == ["run", *fields, "fails_run", "left_in_float", "metrics.accuracy", "metrics.cycles"]
    assert frame.culprit[0] == {"name": "Fuse", "file": "npu/fuse.py", "line": 3, "confirmed": True}
    assert frame["metrics.cycles"].dropna().to_dict() == {0: 9.0}


@pytest.mark.parametrize("fields", [None, {}, {"snr_db": 3.0, "pte_bytes": 2000}])
def test_numbers_have_the_same_dtypes_whatever_a_run_holds(result, store, fields):
    results = [] if fields is None else [result("a", **fields)]
    frame = load_results(store(results).folder)
    assert list(map(str, frame.dtypes[["snr_db", "pte_bytes", "delegates", "expected", "fails_run"]])) == [
        "float64", "Int64", "int64", "bool", "bool",
    ]  # fmt: skip
    assert len(frame) == len(results)


def test_runs_of_older_formats_are_migrated():
    frame = load_results(FORMATS / "1/run", FORMATS / "2/run")
    stored = [json.loads(line) for n in "12" for line in (FORMATS / n / "run/results.jsonl").read_text().splitlines()]
    assert frame.verdict.tolist() == [line["verdict"] for line in stored]
    format_1 = frame[frame.run == str(FORMATS / "1/run")].set_index("case")
    assert format_1.signal["linear[no_input_features]"] == "SIGABRT"
    assert pd.isna(format_1.snr_db["linear[no_input_features]"])


def test_an_incomplete_run_warns_and_has_a_row_for_what_did_not_run(result, store):
    run = store([result("a")], plan={"npu": ["a", "b"]})
    with pytest.warns(UserWarning, match="1 of 2 cases were not run"):
        assert load_results(run.folder).verdict.tolist() == ["pass", "not_run"]


def test_wrong_arguments_say_what_to_give(result, store, tmp_path):
    run = store([result("a")])
    with pytest.raises(TypeError, match="at least one run"):
        load_results()
    with pytest.raises(TypeError, match=r"not a list.*load_results\(\*folders\)"):
        load_results([run.folder])
    for wrong in (tmp_path / "absent", run.folder / "results.jsonl"):
        with pytest.raises(ReportError, match=f"{wrong.name} is not a run.*Give the folder"):
            load_results(run.folder, wrong)
    (run.folder / "results.jsonl").write_text("{}\n")
    with pytest.raises(ReportError, match=r"results\.jsonl:1: not a result"):
        load_results(run.folder)


def test_it_imports_no_torch():
    code = "import sys, etsuite; print(len(etsuite.load_results(sys.argv[1])), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, FORMATS / "1/run"], text=True) == "9 False\n"
