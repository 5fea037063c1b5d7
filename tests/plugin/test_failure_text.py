import traceback

import pytest
import torch

from etsuite.cases.given import given_subject
from etsuite.plugin.failure_text import explain_command, failure_text
from etsuite.reports.results.record import Result

MESSAGE = 'bad\x1b[2J node\n  File "quoted.py", line 1, in a_message'


class Pass(torch.nn.Module):
    def forward(self):
        raise IndexError(MESSAGE)


class Inputs(list):
    def __iter__(self):
        return Pass()()


@pytest.fixture(scope="module")
def result():
    """Its traceback goes through this file, etsuite and torch, and is wrapped as pass managers do."""
    with pytest.raises(RuntimeError) as caught:
        try:
            given_subject(None, Inputs())
        except IndexError as error:
            raise RuntimeError("while running Pass") from error
    text = "".join(traceback.format_exception(caught.value))
    return Result(case="add[1]", flow="f", verdict="error", stage="lower", message="IndexError: bad", traceback=text)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("no", []),
        ("line", []),
        ("short", ["in forward", "while running Pass"]),
        ("auto", ["in forward", "while running Pass"]),
        ("long", ["in forward", "while running Pass", "given.py", "_call_impl", "quoted.py"]),
        ("native", ["in forward", "while running Pass", "given.py", "_call_impl", "quoted.py"]),
    ],
)
def test_the_style_chooses_the_frames(result, style, expected):
    text = failure_text(result, style)
    parts = ["in forward", "while running Pass", "given.py", "_call_impl", "quoted.py"]
    assert [part for part in parts if part in text] == expected
    assert "\x1b" not in text


def test_a_failure_gives_the_explain_command_unless_the_case_is_at_fault(result):
    command = explain_command(result.case, result.flow, 3)
    assert failure_text(result, "no", command).endswith("etsuite explain 'add[1]' --flow f --seed=3")
    assert "explain" not in failure_text(Result(case="c", flow="f", verdict="invalid"), "no", command)
