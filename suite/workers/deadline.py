"""The time limit of one job. It is there to end a hang, so it grows with the model, and leaves out etsuite's work."""

import time

from etsuite.pipeline.job import UNKNOWN_SIZE, Job

_OWN_WORK_FACTOR = 10  # one piece of etsuite's own work may take this many times the default limit


class Deadline:
    """Two clocks, of which one runs at a time: that of the case and its backend, and that of etsuite's own work."""

    def __init__(self, job: Job, allowance: float = 0.0) -> None:
        self._job = job
        self._allowance = allowance
        self._size = UNKNOWN_SIZE
        self._spent = 0.0  # by the case and its backend, up to `_since`
        self._since = time.monotonic()
        self.in_own_work = False

    @property
    def limit(self) -> float:
        """The seconds that the running clock may reach."""
        limit = self._job.time_limit(self._size) + self._allowance
        if self.in_own_work:
            return max(limit, _OWN_WORK_FACTOR * self._job.default_limit(self._size))
        return limit

    def has_passed(self) -> bool:
        elapsed = time.monotonic() - self._since
        if not self.in_own_work:
            elapsed += self._spent
        return elapsed > self.limit

    def set_size(self, size: float) -> None:
        """Fit a default limit to the model. It then starts again, since a download says nothing of a model's size."""
        self._size = size
        if not self._job.timeout:
            self._spent, self._since = 0.0, time.monotonic()

    def set_own_work(self, in_own_work: bool) -> None:
        now = time.monotonic()
        if not self.in_own_work:
            self._spent += now - self._since
        self._since, self.in_own_work = now, in_own_work
