"""From an id to its network, and to the case that runs it."""

import math
from functools import partial

import torch

from etsuite.cases.case import GENERATED, Case, Subject
from etsuite.cases.values import between
from etsuite.graphs.ids import GraphId
from etsuite.graphs.network import BATCH, HIGH, LARGE, LOW, SMALL, Network, Unfit, Value
from etsuite.graphs.rules import RULES
from etsuite.sketch.graph import Ref, Sketch, Values, laid_out
from etsuite.sketch.render import build_subject

FEWEST, MOST = 3, 30  # operators
_TRIES = 300  # of rules, for one network


def network_of(graph: GraphId) -> Network:
    is_large = "large" in graph.options
    net = Network(f"v{graph.version}-{graph.number}", "dynamic" in graph.options, LARGE if is_large else SMALL)
    rules = [rule for rule in RULES if rule.since <= graph.version for _ in range(rule.weight)]
    # Most are small: they cost less to run and to shrink, and most faults need only a few operators.
    wanted = FEWEST + net.pick(*range(net.pick(5, 8, 8, 12, 12, MOST - FEWEST + 1)))
    shape = _image_shape(net) if is_large else _any_shape(net, "channels_last" in graph.options)
    net.values.append(net.input(*shape))

    for _ in range(_TRIES):
        if net.operators >= wanted:
            break
        x = _operand(net)
        with net.attempt():
            made = net.pick(*(rule for rule in rules if x.rank in rule.ranks)).add(net, x)
            if net.operators > MOST:
                raise Unfit
            net.values += made if isinstance(made, list) else [made]
    return net


def _any_shape(net: Network, is_image: bool) -> list[int]:
    shape = [BATCH if net.dynamic else net.pick(1, 1, 2, 3)]
    for _ in range(3 if is_image else net.pick(1, 2, 2, 2, 3, 3, 3, 3, 3, 4)):
        shape.append(net.size(*shape[1:]) if len(shape) < 4 else 2)
    if len(shape) == 2:
        shape[1] += 4
    return shape


def _image_shape(net: Network) -> list[int]:
    """Return a shape of rank 4 that leaves room for the values to grow."""
    while True:
        shape = [BATCH if net.dynamic else net.pick(1, 1, 1, 2), net.size(), net.size(), net.size()]
        if 3 * math.prod(shape) in net.scale.elements:
            return shape


def _operand(net: Network) -> Value:
    """Mostly the latest value. An earlier one makes a branch."""
    return net.values[-1] if net.chance(0.75) else net.pick(*net.values[-5:])


def sketch_of(graph: GraphId) -> Sketch:
    """The id fixes the weights. The inputs come from torch's global generator, as those of any case do."""
    net = network_of(graph)
    read = {name for step in net.steps for name in step.reads}
    computed = [value for value in net.values if value.name not in net.inputs]
    outputs = [value for value in computed if value.name not in read or net.chance(0.12)]

    def sample(batch: int) -> Values:
        shapes = {name: (batch, *x.shape[1:]) if net.dynamic else x.shape for name, x in net.inputs.items()}
        return {name: between(LOW, HIGH).draw(shape, torch.float32) for name, shape in shapes.items() if name in read}

    samples = [sample(batch) for batch in ((BATCH, 2, 5) if net.dynamic else (BATCH, BATCH))]
    constants = {name: constant for name, constant in net.constants.items() if name in read}
    calibration = [*samples, sample(BATCH), sample(BATCH)]
    sketch = Sketch(tuple(net.steps), tuple(Ref(value.name) for value in outputs), constants, samples, calibration)
    if "channels_last" in graph.options:
        sketch = sketch.map_tensors(lambda name, tensor: laid_out(tensor, name in net.inputs and tensor.dim() == 4))
    return sketch.map_tensors(lambda _, tensor: tensor.half()) if "float16" in graph.options else sketch


def graph_case(graph: GraphId) -> Case:
    """Its operators are read from the exported graph, so that listing cases generates nothing."""
    return Case(str(graph), partial(_build, graph), tags=frozenset({GENERATED, "chain", *graph.options}), smoke=False)


def _build(graph: GraphId) -> Subject:
    return build_subject(sketch_of(graph))
