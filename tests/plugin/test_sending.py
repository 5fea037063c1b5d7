import pickle
import threading

import pytest
import torch
from torch import nn

from etsuite.workers.sending import dumps

X = torch.linspace(-2, 2, 8).reshape(2, 4)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return {"y": torch.cond(x.sum() > 1, torch.sin, torch.cos, (self.linear(x),))[:, 1:3]}


def exported(**options):
    return torch.export.export(nn.Linear(4, 4), (X,), **options).module()


def quantized():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(nn.Linear(4, 4), (X,)).module(check_guards=False), quantizer)
    prepared(X)
    return convert_pt2e(prepared)


MODULES = {
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
    "weight_norm_rnn": lambda: nn.utils.parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0"),
    "old_weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)).eval(),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(*(nn.Linear(4, 4) for _ in range(600)))),
    "exported": exported,
    "exported_dynamic": lambda: exported(dynamic_shapes=({0: torch.export.Dim("batch")},)),
    "exported_cond": lambda: torch.export.export(Branching(), (X,)).module(),
    "exported_inside": lambda: nn.Sequential(exported(), nn.ReLU()),
    "unflattened": lambda: torch.export.unflatten(torch.export.export(nn.Sequential(nn.Linear(4, 4)), (X,))),
    "quantized": quantized,
}


def sent(value):
    return pickle.loads(dumps(value))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_arrives_with_its_weights_and_its_answer(name):
    module = MODULES[name]()
    arrived = sent(module)
    torch.testing.assert_close(arrived.state_dict(), module.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(arrived(X), module(X), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weight_norm", "exported_cond", "quantized"])
def test_a_worker_exports_the_graph_that_the_test_would(name, run_case, tmp_path):
    module, path = MODULES[name](), tmp_path / "graph"

    def export_there():
        path.write_text(torch.export.export(module, (X,)).graph_module.code)
        return nn.ReLU(), (X,)

    assert run_case("portable", export_there).verdict == "pass"
    assert path.read_text() == torch.export.export(module, (X,)).graph_module.code


def test_views_keep_their_strides_and_share_their_memory():
    base = torch.arange(24.0).reshape(2, 3, 4)
    views = base, base[1, :, ::2], base.permute(2, 0, 1), base[0, 0].expand(5, 4), nn.Parameter(base[0]), base[:0]
    arrived = sent(views)
    for tensor in (base, arrived[0]):
        tensor.neg_()
    for there, here in zip(arrived, views, strict=True):
        assert (type(there), there.stride(), there.tolist()) == (type(here), here.stride(), here.tolist())


def test_tensors_keep_their_dtype_and_only_a_leaf_requires_grad():
    leaf = X.clone().requires_grad_()
    arrived = sent([leaf, leaf * 2, X.to(torch.float8_e4m3fn), torch.empty(0, 3)])
    assert [tensor.requires_grad for tensor in arrived] == [True, False, False, False]
    assert arrived[1].equal(X * 2) and arrived[2].dtype == torch.float8_e4m3fn and arrived[3].shape == (0, 3)


def test_a_new_hook_does_not_replace_one_that_was_sent(monkeypatch):
    module = nn.Identity()
    hook_id = module.register_forward_hook(lambda module, args, output: output + 1).id
    payload = dumps(module)
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", hook_id)
    arrived = pickle.loads(payload)
    arrived.register_forward_hook(lambda module, args, output: output * 2)
    assert arrived(3) == 8


def test_what_cannot_be_sent_is_invalid_and_says_what_to_do(run_case):
    module = nn.ReLU()
    module.lock = threading.Lock()
    result = run_case("portable", lambda: (module, (X,)))
    assert result.verdict == "invalid"
    assert "cannot pickle '_thread.lock'" in result.message and "To fix:" in result.message
