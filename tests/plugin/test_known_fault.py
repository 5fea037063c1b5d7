"""A plain run names the catalogued fault of a user's model, and stays red."""

import importlib.metadata

import pytest

from etsuite.plugin.execution import Slot, _is_regression
from etsuite.reports.results.record import Result

MODEL = """
import torch

def test_mine(test_runner):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.PReLU())
    test_runner.lower_and_run_model(model, (torch.randn(2, 4),))
"""


@pytest.mark.skipif(importlib.metadata.version("executorch") != "1.6.0", reason="a fault of 1.6.0")
def test_the_failure_says_where_it_is_raised_where_it_is_caused_and_what_to_do(folder):
    folder.write("test_mine.py", MODEL)
    done = folder.pytest("test_mine.py", "--flow", "xnnpack", "--et-no-rerun", "--et-report-dir", "run")
    (result,) = folder.results().values()
    assert (done.returncode, result["verdict"], result["fault"]) == (1, "error", "xnnpack-prelu-rank")
    for text in ("error at lower in ChannelsLastTaggedReshapePass", "caused in: PreluConfig", "workaround: Unsqueeze"):
        assert text in done.stdout


@pytest.mark.parametrize(
    ("built_in", "fields", "is_new"),
    [
        (True, {"baseline": "pass"}, True),
        (False, {"edits": ["op_add.py:3"]}, True),
        (False, {"baseline": "pass"}, False),  # the user may have changed the model
        (True, {}, False),
        (True, {"baseline": "mismatch", "expected": True}, False),
    ],
)
def test_what_only_a_change_to_the_backend_can_have_broken_is_no_known_fault(built_in, fields, is_new):
    result = Result(case="case", flow="xnnpack", verdict="mismatch", **fields)
    assert _is_regression(Slot(None, "case", built_in=built_in), result) == is_new
