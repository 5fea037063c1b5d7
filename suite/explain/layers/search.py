"""Looks for the smallest set of layers that lifts a model over a target. Layers are known here by their numbers.

Picking the layer with the best gain again and again does not work: two layers that round the same tensor, or that
each ruin the result, gain nothing until both are in float. So the search starts from a set that is large enough,
and drops what it can.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

_MAX_TRIES = 128  # of smaller sets, to prove that there is none
_SPARES = 6  # larger sets
_CANDIDATES = 4  # layers that are tried for each of those


def smallest_set(orders: Sequence[Sequence[int]], enough: Callable[[frozenset[int]], bool]) -> tuple[list[int], bool]:
    """Return the smallest set found that is `enough`, and whether every smaller one was tried.

    Each order holds all the layers, the most suspect first. All of them together must be enough, and none must not.
    """
    candidates = [_pruned(_shortest_prefix(order, enough), enough) for order in orders]
    found = min(candidates, key=len)
    layers, tries = orders[0], 0
    for size in range(1, len(found)):
        if size > 1:  # single layers cost nothing: the ranking has tried them
            tries += math.comb(len(layers), size)
        if tries > _MAX_TRIES:
            return found, False
        for smaller in itertools.combinations(layers, size):
            if enough(frozenset(smaller)):
                return list(smaller), True
    return found, True


def larger_sets(
    start: Sequence[int], order: Sequence[int], snr: Callable[[frozenset[int]], float]
) -> Iterator[list[int]]:
    """Yield sets that grow by one layer at a time, for a backend that rounds a little worse than eager does."""
    chosen = list(start)
    for _ in range(min(_SPARES, len(order) - len(start))):
        candidates = [layer for layer in order if layer not in chosen][:_CANDIDATES]
        chosen = [*chosen, max(candidates, key=lambda layer: snr(frozenset({*chosen, layer})))]
        yield chosen


def _shortest_prefix(order: Sequence[int], enough: Callable[[frozenset[int]], bool]) -> list[int]:
    """Return the fewest layers from the start of the order that are enough."""
    size = bisect.bisect_left(range(len(order)), True, lo=1, key=lambda size: enough(frozenset(order[:size])))
    return list(order[:size])


def _pruned(layers: list[int], enough: Callable[[frozenset[int]], bool]) -> list[int]:
    """Return the layers without those that are not needed."""
    kept = list(layers)
    for layer in reversed(layers):
        if enough(frozenset(kept) - {layer}):
            kept.remove(layer)
    if kept == layers:
        return kept
    return _pruned(kept, enough)  # errors can cancel, so dropping one layer may have made another needless
