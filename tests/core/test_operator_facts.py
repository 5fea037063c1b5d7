from etsuite import operator_facts
from etsuite.evaluator.replay import Replay
from etsuite.operator_facts import OPERATORS, Fact
from etsuite.oracle.near_ties import runs_with_other_roundings
from etsuite.reports.catalogue.patterns import Pattern


def test_every_row_names_an_operator_of_torch():
    for name in OPERATORS:
        assert Pattern.parse(name).nodes == ((name,),)


def test_facts_set_the_bounds_and_families_do_not(module, monkeypatch):
    import torch.ao.quantization.fx._decomposed

    def rounded(x):
        ops, options = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *options), *options)

    x = torch.linspace(-3, 3, 64).reshape(1, 1, 64)
    model = module(lambda m, x: rounded(torch.avg_pool1d(rounded(x), 3, 2, 1)))
    replay = Replay(torch.export.export(model, (x * x,)))

    def all_rounded_up():
        return next(runs_with_other_roundings(replay, [[x * x]]))[0].values[0].tolist()

    before, row = all_rounded_up(), OPERATORS["avg_pool1d"]
    monkeypatch.setitem(operator_facts.OPERATORS, "avg_pool1d", row._replace(family="softmax"))
    assert all_rounded_up() == before
    monkeypatch.setitem(operator_facts.OPERATORS, "avg_pool1d", row._replace(facts=Fact.NONE))
    assert all_rounded_up() != before
