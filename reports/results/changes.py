"""The ways in which a result can differ from what was accepted. Each is worse, better or neither.

The names of the kinds are stored in results, and are keys of `etsuite diff --json`.
"""

import msgspec

# The case fails, and nothing excuses it.
FAILURES = {
    "newly_failing": "Newly failing",
    "failing_differently": "Failing differently",
    "failing_worse": "Failing worse",
    "not_run": "Planned but not run",
    "suite_fault": "Faults of etsuite",
}
WORSE_FIGURES = {
    "snr_down": "SNR down",
    "size_up": "Program size up",
    "cycles_up": "Cycles up",
    "bytes_up": "Bytes up",
    "score_worse": "Score worse",
    "score_moved": "Score with no declared direction moved",
    "figure_lost": "No longer measured",
}
# These fail a run whatever the verdict is.
LOSSES = {
    "delegation_lost": "Lost delegation",
    "quantization_lost": "Lost quantization",
    "not_executed": "No longer executed, only lowered",
    "weaker_evidence": "Weaker evidence",
    **WORSE_FIGURES,
    "outdated": "No longer failing, but still listed",
}
WORSE = FAILURES | LOSSES
BETTER = {
    "fixed": "Fixed",
    "delegation_gained": "Delegation gained",
    "quantization_gained": "Quantization gained",
    "figure_better": "Figures better",
}
NEITHER = {
    "now_unsupported": "Failed, and now unsupported",
    "cost_of_gain": "Moved with a gain",
    "marked": "Excused by its test or flow",
    "other_processor": "Listed as failing on another kind of processor",
    "not_checked": "Not checked here",
    "added": "Added",
    "missing": "Missing",
}
KINDS = WORSE | BETTER | NEITHER


class Change(msgspec.Struct, frozen=True):
    """One difference, with what was accepted and what is now in words."""

    kind: str
    old: str
    new: str
