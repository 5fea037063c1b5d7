"""Shards, and the order of cases."""

import hashlib
import heapq
import statistics
from collections.abc import Callable, Mapping, Sequence

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.plugin.execution import SLOT
from etsuite.reports.results.record import Key

MODEL_COST = 50  # in ordinary cases, for a model or a case that asks for more time, if it has no timing yet


def _key(item: pytest.Item) -> Key:
    """Name an item in a way that does not move with pytest's rootdir, as its node id does."""
    return item.stash[SLOT].key if SLOT in item.stash else ("", f"{item.path.name}::{item.nodeid.partition('::')[2]}")


def _estimator(durations: Mapping[Key, float]) -> Callable[[pytest.Item], float]:
    usual = statistics.median(durations.values()) if durations else 1.0

    def estimate(item: pytest.Item) -> float:
        slot = item.stash.get(SLOT, None)
        long = slot and slot.case and (slot.case.timeout or ("model" in slot.case.tags and not slot.case.smoke))
        return max(durations.get(_key(item), usual * (MODEL_COST if long else 1)), 0.001)

    return estimate


def digest(items: Sequence[pytest.Item], durations: Mapping[Key, float]) -> str:
    """Return a digest of the plan, which is equal only where the shards are cut alike."""
    rows = sorted((_key(item), durations.get(_key(item), 0.0)) for item in items)
    return hashlib.sha256(ascii(rows).encode()).hexdigest()[:16]


def shard(items: Sequence[pytest.Item], index: int, count: int, durations: Mapping[Key, float]) -> list[pytest.Item]:
    """Return one shard's items. The longest go first, each to the shard that has the least so far."""
    estimate = _estimator(durations)
    loads, ours = [(0.0, number) for number in range(1, min(count, len(items)) + 1)], set()
    for item in sorted(items, key=lambda item: (-estimate(item), _key(item))):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + estimate(item), number))
        if number == index:
            ours.add(item)
    return [item for item in items if item in ours]


def order(
    items: Sequence[pytest.Item], flows: Sequence[TestFlow], durations: Mapping[Key, float] | None
) -> list[pytest.Item]:
    """Order items by backend, since each has its own warm worker. With `durations`, the longest cases go first."""
    backends = list(dict.fromkeys(flow.backend for flow in flows))
    estimate = _estimator(durations or {})

    def place(item: pytest.Item) -> tuple[int, float]:
        slot = item.stash.get(SLOT, None)
        if not slot:
            return -1, 0.0
        backend = backends.index(slot.flow.backend)
        if not slot.case or durations is None:
            return backend, 0.0  # tests keep their order, which pytest chose for the sake of their fixtures
        return backend, -estimate(item)

    return sorted(items, key=place)
