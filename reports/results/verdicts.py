"""The verdicts, and the sets of them that several modules need."""

from typing import Literal, get_args

Verdict = Literal[
    "pass", "fallback", "lowered", "unsupported", "imprecise", "mismatch", "quant_loss",
    "error", "crash", "timeout", "flaky", "invalid", "not_run",
]  # fmt: skip

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING = frozenset(VERDICTS) - {"pass", "fallback", "lowered", "unsupported"}
WRONG_NUMBERS = frozenset({"imprecise", "mismatch", "quant_loss"})
TAKEN = frozenset({"pass", "lowered"})  # the backend took the case, and nothing was found wrong
