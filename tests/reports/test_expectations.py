import pytest

from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.results.record import Culprit, ReportError


def entry(verdict="mismatch", stage="compare", versions=None, case="add[1x2]"):
    executorch = f"executorch = {versions}\n" if versions is not None else ""
    head = f'[[expect]]\nflow = "npu"\nverdict = "{verdict}"\nstage = "{stage}"\nreason = "why"\n'
    return f'{head}{executorch}cases = ["{case}"]\n'


@pytest.fixture
def baseline(tmp_path):
    def load(text, executorch="1.6.0"):
        (tmp_path / "known.toml").write_bytes(text.encode(errors="surrogateescape"))
        return load_baseline([tmp_path / "known.toml"], executorch)

    return load


@pytest.mark.parametrize(
    ("listed", "found", "red", "fixed"),
    [
        (("mismatch", "compare"), ("mismatch", "compare"), False, False),
        (("error", "lower"), ("error", "run"), True, False),
        (("mismatch", "compare"), ("imprecise", "compare"), True, False),
        (("mismatch", "compare"), ("pass", "compare"), False, True),
        (("mismatch", "compare"), ("not_run", ""), True, False),
        (("flaky", "run"), ("crash", "run"), False, False),
        (("flaky", "run"), ("mismatch", "compare"), False, False),
        (("flaky", "run"), ("not_run", ""), True, False),
        (("pass", ""), ("fallback", "compare"), True, False),
        (("pass", ""), ("lowered", "serialize"), False, False),
        (("fallback", ""), ("fallback", "compare"), False, False),
    ],
)
def test_only_what_was_expected_is_green(baseline, result, listed, found, red, fixed):
    judged = baseline(entry(*listed)).apply(result("add[1x2]", found[0], stage=found[1]))
    assert (judged.fails_run, judged.fixed, judged.baseline) == (red, fixed, listed[0])


def test_a_known_failure_gets_its_reason_on_a_copy(baseline, result):
    failure = result("add[1x2]", "mismatch")
    assert baseline(entry()).apply(failure).known == "why"
    assert not failure.expected


def test_ids_are_exact_and_an_unknown_case_may_fall_back(baseline, result):
    known = baseline(entry("pass"))
    for other in (result("add1", "fallback"), result("add[1x2]", "fallback", flow="dsp")):
        assert (known.apply(other).baseline, known.apply(other).fails_run) == ("", False)


def test_an_expectation_that_needs_execution_does_not_apply_to_a_lowered_case(baseline, result):
    lowered = result("add[1x2]", "lowered")
    assert baseline(entry("crash", "run")).apply(lowered).baseline == ""
    assert baseline(entry("crash", "lower")).apply(lowered).baseline == "crash"


@pytest.mark.parametrize(
    ("running", "verdict", "note"),
    [
        ("1.6.0+cpu", "pass", None),
        ("1.5.1", "mismatch", None),
        ("1.7.0.dev1", "pass", "1.6.0"),
        ("1.5.2", "mismatch", "1.5.1"),
    ],
)
def test_the_nearest_recorded_version_stands_in(baseline, result, running, verdict, note):
    known = baseline(entry(versions=["1.5.1"]) + entry("pass", versions=["1.6.0"]), running)
    assert known.apply(result("add[1x2]")).baseline == verdict
    assert known.notes == ([f"npu: no expectations for executorch {running}; using those for {note}"] if note else [])


def test_a_file_from_a_windows_editor_is_fine(baseline, result):
    known = baseline("\ufeff" + entry("MisMatch").replace("\n", "\r\n"))
    assert known.apply(result("add[1x2]", "mismatch")).expected


def test_a_run_is_the_next_ones_baseline(store, result):
    run = store([result("a", "error", message="no kernel\ndetails"), result("b", "not_run")])
    known = load_baseline([run.folder], "1.6.0")
    assert known.apply(result("a", "error", message="no kernel")).known == "no kernel"
    assert known.apply(result("b", "not_run")).fails_run


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (entry("mismach"), r":9: 'mismach' is no verdict to expect\. Use mismatch"),
        (entry("not_run"), r":9: 'not_run' is no verdict"),
        (entry() + "tolerance = 3\n", r":13: .*unknown field `tolerance`"),
        (entry().replace('flow = "npu"\n', ""), r":7: .*missing required field `flow`"),
        (entry().replace('stage = "compare"\n', ""), r":9: an expected mismatch needs its stage"),
        (entry().replace('["add[1x2]"]', '"add"'), r":12: Expected `array`"),
        (entry(versions=[">=1.5"]), r":12: list exact versions"),
        (entry(versions=[]), r":12: list exact versions"),
        (entry().replace('"npu"', "npu"), r":8: not valid TOML"),
        (entry().replace("[[expect]]", "[[expected]]"), r":7: unexpected `expected`"),
        ("# caf\udce9\n", r":7: not UTF-8"),
        (entry("pass", versions=["1.0.0"]), r":7: add\[1x2\] on npu is pass here, and mismatch at compare in .*toml:1"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(baseline, second, message):
    with pytest.raises(ReportError, match=r"known\.toml" + message):
        baseline(entry() + second)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ReportError, match=r"absent\.toml: No such file"):
        load_baseline([tmp_path / "absent.toml"], "1.6.0")


def test_a_flaky_case_needs_no_stage_and_is_not_fixed_by_a_pass(baseline, result):
    judged = baseline(entry("flaky").replace('stage = "compare"\n', "")).apply(result("add[1x2]"))
    assert (judged.fails_run, judged.fixed) == (False, False)


def held(tmp_path, text, *results, **options):
    (path := tmp_path / "own.toml").write_text(text)
    baseline = load_baseline([path], "1.6.0", **options)
    return [baseline.apply(result) for result in results]


GLOBS = """
[[expect]]
flow = "NP*"
verdict = "error"
stage = "lower"
message = "empty tensor"
issue = "https://example.org/7"
owner = "npu-team"
cases = ["*[empty*]"]

[[expect]]
flow = "npu"
verdict = "pass"
cases = ["mul[empty_dim0]"]
"""


def test_a_glob_excuses_its_own_error_and_yields_to_an_id(tmp_path, result):
    listed, other, named, passing, unlisted = held(
        tmp_path,
        GLOBS,
        result("add[empty_dim1]", "error", message="no empty tensor is allowed"),
        result("add[empty_dim0]", "error", message="KeyError: 3"),
        result("mul[empty_dim0]", "error", message="empty tensor"),
        result("sub[empty]"),
        result("add[e]", "error", message="empty tensor"),
    )
    assert (listed.fails_run, listed.issue, listed.owner) == (False, "https://example.org/7", "npu-team")
    assert (other.fails_run, other.baseline_message, named.fails_run) == (True, "empty tensor", True)
    assert (passing.fixed, unlisted.unrecorded, other.unrecorded) == (False, True, False)


def test_expect_keeps_a_glob_and_adds_only_what_it_does_not_cover(tmp_path, result, store, cli):
    (path := tmp_path / "own.toml").write_text(GLOBS)
    run = [result("add[empty]", "error", message="empty tensor"), result("mul[empty_dim0]"), result("sub[empty]")]
    assert "match nothing" not in cli("expect", store(run).folder, "--out", path, "--prune").stdout
    text = path.read_text()
    assert GLOBS.split("\n\n")[0].strip() in text and ("add[empty]" in text, "sub[empty]" in text) == (False, True)


@pytest.mark.parametrize("kind", ["run", "file", "older file"])
def test_a_known_error_excuses_no_other_at_its_stage(tmp_path, result, store, cli, kind):
    def error(message, place="FoldPass", line=3):
        return result("add[a]", "error", message=message, culprit=Culprit(place, "npu/fold.py", line, False))

    path = store([error("IndexError: 7 is out of range")]).folder
    if kind != "run":
        if kind == "older file":
            older = (
                '[[expect]]\nflow = "npu"\nverdict = "error"\nstage = "lower"\nreason = "mine"\ncases = ["add[a]"]\n'
            )
            assert not held(tmp_path, older, error("anything"))[0].fails_run
        cli("expect", path, "--out", path := tmp_path / "own.toml")
        assert ("mine" in path.read_text()) == (kind == "older file")
    later = [
        error("IndexError: 9 is out of range", line=5),
        error("KeyError"),
        error("IndexError: 7 is out of range", "X"),
    ]
    assert [load_baseline([path], "1.6.0").apply(one).fails_run for one in later] == [False, True, True]


def test_a_flow_with_options_has_the_shipped_expectations_of_the_plain_one(tmp_path, result):
    text = '[[expect]]\nflow = "npu"\nverdict = "crash"\nstage = "lower"\ncases = ["add[a]"]\n'
    crash = result("add[a]", "crash", flow="npu+macs=64")
    assert [held(tmp_path, text, crash, given_by_user=given)[0].expected for given in (False, True)] == [True, False]
