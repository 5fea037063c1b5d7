"""Files that a release wrote still open whole.

Each folder of formats/ has a real `run`, and the `expectations.toml` that the same release recorded from it.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.catalogue.causes import whose_fault
from etsuite.reports.results.record import FAILING, FORMAT_VERSION, Result
from etsuite.reports.store.folder import RunWriter, load_info, load_run

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(params=sorted(path.name for path in FORMATS.iterdir()))
def saved(request, tmp_path):
    return Path(shutil.copytree(FORMATS / request.param, tmp_path / "saved"))


def test_every_stored_value_is_read(saved):
    lines = [json.loads(line) for line in (saved / "run/results.jsonl").read_text().splitlines()]
    run = load_run(saved / "run")
    assert (run.info.complete, run.warnings) == (True, [])
    for line, result in zip(lines, run.results, strict=True):
        assert line.items() <= json.loads(msgspec.json.encode(result)).items()


def test_its_expectations_cover_it(saved):
    run = load_run(saved / "run")
    baseline = load_baseline([saved / "expectations.toml"], run.info.packages["executorch"], given_by_user=True)
    judged = list(map(baseline.apply, run.results))
    assert [result.baseline for result in judged] == [result.verdict for result in run.results]
    assert not any(result.fails_run for result in judged)


def test_every_command_takes_it(saved, cli):
    run, merged = saved / "run", saved / "merged"
    commands = [
        ["merge", run, "--out", merged],
        ["diff", run, merged],
        ["history", run, merged],
        ["report", run, "--out", saved / "report.html"],
        ["expect", run, "--out", saved / "expectations.toml"],
    ]
    assert [cli(*command).exit_code for command in commands] == [0] * len(commands)
    assert load_info(merged).format_version == FORMAT_VERSION
    assert load_run(merged).results == sorted(load_run(run).results, key=lambda result: result.key)


def test_a_failure_that_its_baseline_listed_is_still_new_against_a_pass(saved, cli, store):
    file = saved / "run/results.jsonl"
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    failures = [line for line in lines if line["verdict"] in FAILING]
    for line in failures:
        line.update(expected=True, known="an old fault", baseline=line["verdict"])
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    passes = [Result(case=line["case"], flow=line["flow"], verdict="pass") for line in failures]
    found = json.loads(cli("diff", store(passes).folder, saved / "run", "--json").stdout)
    assert failures
    assert {line["case"] for line in failures} == {row["case"] for row in found["newly_failing"]}


def test_it_can_be_resumed(saved):
    *earlier, last = load_run(saved / "run").results
    file = saved / "run/results.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    writer = RunWriter.resume(saved / "run")
    writer.add(last)
    assert writer.finish().info.complete
    assert load_info(saved / "run").format_version == FORMAT_VERSION
    assert load_run(saved / "run").results == [*earlier, last]


def test_format_1_gets_the_facts_that_were_in_its_messages():
    results = {result.case: result for result in load_run(FORMATS / "1/run").results}
    facts = {case: (r.at_fault, r.output, r.signal) for case, r in results.items()}
    assert {case: own for case, own in facts.items() if own != ("", None, "")} == {
        "state[counter]": ("quantizer", 0, ""),
        "addmm[alpha=2.0]": ("", 0, ""),
        "log_softmax[0x3x4-dim=0]": ("", None, "SIGFPE"),
        "linear[no_input_features]": ("", None, "SIGABRT"),
    }
    assert whose_fault(results["state[counter]"]) == "quantizer"
    assert {case for case, result in results.items() if result.left_in_float} == {"abs[2x3x4x5]", "addmm[3x4]"}


def test_format_1_does_not_say_what_it_selected_and_so_prunes_nothing(cli, tmp_path):
    file = tmp_path / "known.toml"
    file.write_text((FORMATS / "1/expectations.toml").read_text().replace('"addmm[3x4]"', '"other"'))
    assert "format 1 did not record" in cli("expect", FORMATS / "1/run", "--out", file, "--prune").stderr
    assert '"other"' in file.read_text()
