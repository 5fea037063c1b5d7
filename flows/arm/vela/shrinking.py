"""Cuts a TOSA graph down to the fewest operators with which Vela fails in the same way."""

import time
from collections.abc import Iterator

from etsuite.flows.arm.tosa_graph import Graph
from etsuite.flows.arm.vela.failure import Bench, Failure

_PORT_TYPES = ("BOOL", "INT8", "INT16", "INT32")
# Vela compiles these together with the rescale that follows them, and takes another way without one.
_ACCUMULATE = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D", "MATMUL")


def shrink(failure: Failure, bench: Bench, seconds: float) -> tuple[Failure, bool]:
    """Return the failure of the smallest graph that was found in that time, and whether no cut of it is left to try."""
    deadline = time.monotonic() + seconds
    tried = set()
    while failure.graph.is_plain:
        for graph in _smaller(failure, bench):
            if time.monotonic() > deadline:
                return failure, False
            if (key := (graph.inputs, graph.outputs)) in tried:
                continue
            tried.add(key)
            found = bench.try_graph(graph)
            if found and found.kind == failure.kind:
                failure = found
                break
        else:
            return failure, True
    return failure, False


def _smaller(failure: Failure, bench: Bench) -> Iterator[Graph]:
    """Yield parts of the graph. Those that would gain the most come first."""
    graph, outputs = failure.graph, failure.graph.outputs
    inner = [name for name in _cut_points(graph, bench) if name not in outputs]
    if len(outputs) > 1:
        yield from (graph.part([other for other in outputs if other != name]) for name in outputs)
    for at in _by_halves(len(inner)):
        yield graph.part([inner[at]])
        yield graph.part(outputs, [inner[at]])
    if len(outputs) > 1:
        for name in outputs:
            for earlier in _cut_points(graph.part([name]), bench)[-2:-1]:
                yield graph.part(list(dict.fromkeys(earlier if other == name else other for other in outputs)))
    # A rescale that has operations of its own was not fused, and may only hand on a sum that is wrong already.
    before = graph.producers.get(failure.operator.inputs[0]) if failure.operator.inputs else None
    if before and before.kind in _ACCUMULATE and graph.tensors[before.outputs[0]].dtype in _PORT_TYPES:
        yield graph.part(before.outputs)


def _cut_points(graph: Graph, bench: Bench) -> list[str]:
    """Return the tensors at which a graph can be made to start or to end, in its order."""
    names = [name for operator in graph.computing if operator.kind not in _ACCUMULATE for name in operator.outputs]
    return [name for name in names if name in bench.values and graph.tensors[name].dtype in _PORT_TYPES]


def _by_halves(length: int) -> list[int]:
    """Return every position: the middle one, then the middles of the two halves, and so on."""
    order, parts = [], [range(length)]
    for part in parts:
        if part:
            order.append(part[len(part) // 2])
            parts += [part[: len(part) // 2], part[len(part) // 2 + 1 :]]
    return order
