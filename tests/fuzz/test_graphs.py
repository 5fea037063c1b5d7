import hashlib

import pytest
import torch

from etsuite.flow.registry import UsageError
from etsuite.graphs.generator import graph_case, network_of
from etsuite.graphs.ids import GraphId
from etsuite.recognise.places import graph_of


def test_released_ids_keep_their_networks():
    """A change to what an id gives needs a new version of the ids. Never paste a new digest here."""
    text = repr([[(step.target, step.args, step.kwargs) for step in network_of(GraphId(n)).steps] for n in range(60)])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "0ac55289d43135a9"


@pytest.mark.parametrize("options", [(), ("dynamic",), ("channels_last",), ("float16",), ("large",)])
def test_networks_run_and_their_values_are_finite_and_alive(options):
    for number in range(100, 115):
        assert 3 <= len(graph_of(network_of(GraphId(number, options)).steps)) <= 30
        subject = graph_case(GraphId(number, options)).build()
        first, second = (subject.module(*sample) for sample in subject.samples[:2])
        assert all(output.isfinite().all() and output.any() for output in first)
        assert not all(map(torch.equal, first, second))


def test_large_networks_have_more_channels_than_a_block_and_kernels_and_strides_that_must_be_split():
    networks = [network_of(GraphId(number, ("large",))) for number in range(40)]
    convolutions = [(net, step) for net in networks for step in net.steps if step.target == "aten.conv2d.default"]
    filters = [net.constants[step.args[1].name].value.shape for net, step in convolutions]
    assert max(shape[0] for shape in filters) > 64 and max(shape[2] for shape in filters) > 8
    assert max(max(step.args[3]) for _, step in convolutions if len(step.args) > 3) > 3


def test_an_id_may_be_a_range_with_options_in_any_order_and_letter_case():
    ids = GraphId.parse("Graph[V1-8..9-float16-dynamic]")
    assert list(map(str, ids)) == ["graph[v1-8-dynamic-float16]", "graph[v1-9-dynamic-float16]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("graph[12]", "is no id"),
        ("graph[v99-1]", "a later etsuite"),
        ("graph[v1-1-half]", "no option half"),
        ("graph[v1-0..99999]", "at most 10,000"),
    ],
)
def test_a_wrong_id_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        GraphId.parse(text)
