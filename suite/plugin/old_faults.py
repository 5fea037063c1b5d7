"""Tells a fault that an edit made from an old one, for a case that the base never ran."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import msgspec

from etsuite.flow.definition import TestFlow
from etsuite.pipeline.job import Job
from etsuite.pipeline.probes import PROBES
from etsuite.reports.baseline.accepted import baseline_of_results
from etsuite.reports.results.record import FAILING, OLD_FAULT, WRONG_NUMBERS, Result
from etsuite.workers.old_text import OldText
from etsuite.workers.pool import Pool, Settings


class OldFaults:
    """Runs such a case on the backend's recorded text, in workers that start when the first is needed."""

    def __init__(
        self, flows: Sequence[TestFlow], settings: Settings, texts: Mapping[str, OldText], tick: Callable[[], None]
    ) -> None:
        """`texts` has the flows whose changes the recorded text undoes whole."""
        old_text = {name: file for text in texts.values() for name, file in text.items()}
        self._pool = Pool(flows, replace(settings, traced=None, rerun=False, old_text=old_text), tick)
        self._flows = set(texts)
        self._works: dict[str, bool] = {}

    def close(self) -> None:
        self._pool.close()

    def run(self, job: Job) -> Result | None:
        """Return what the job gives on the recorded text, or None if that shows nothing."""
        if job.flow.name not in self._flows or not self._can_run(job.flow):
            return None
        old = self._pool.run_once(replace(job, keep_artifacts=None))
        return old if old.conclusive else None

    def _can_run(self, flow: TestFlow) -> bool:
        """Return whether any small case works on the recorded text. If all failed there, it would excuse anything."""
        if flow.name not in self._works:
            results = (self._pool.run_once(Job(case, flow)) for case in PROBES)
            self._works[flow.name] = any(result.verdict not in FAILING for result in results)
        return self._works[flow.name]


def held_against(old: Result, new: Result, seed: int) -> Result:
    """Return the new result as the gate sees it beside the old one. A failure is excused unless the old did better."""
    judged = baseline_of_results([old], seed).apply(new)
    if new.verdict not in FAILING or _did_better(old, judged):
        return judged
    return msgspec.structs.replace(judged, expected=True, known=OLD_FAULT, changes=[], baseline_message="")


def _did_better(old: Result, new: Result) -> bool:
    # The same bytes give other numbers in native code only by chance, as with memory that was never written.
    if new.pte_sha256 and old.pte_sha256 == new.pte_sha256 and old.evidence == "runtime" and new.stage != "serialize":
        return False
    if old.verdict not in FAILING:
        return True
    was_nearly_right = old.verdict in WRONG_NUMBERS - {"mismatch"}
    return was_nearly_right and (new.verdict != old.verdict or new.has_change("failing_worse"))
