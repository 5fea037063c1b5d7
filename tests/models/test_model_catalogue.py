import pkgutil
import re
import subprocess
import sys
from importlib import import_module

import cloudpickle
import pytest
import torch

import etsuite.models
from etsuite.cases.case import Case, Cases, Unavailable

MODULES = [f"etsuite.models.{m.name}" for m in pkgutil.iter_modules(etsuite.models.__path__) if m.name[0] != "_"]


def all_cases():
    for module in MODULES:
        for value in vars(import_module(module)).values():
            if isinstance(value, Cases):
                yield from value
            elif isinstance(value, Case):
                yield value


def build(case_id, seed=0):
    (case,) = (case for case in all_cases() if case.id == case_id)
    torch.manual_seed(seed)
    try:
        return cloudpickle.loads(cloudpickle.dumps(case)).build()
    except Unavailable as reason:
        pytest.skip(str(reason))


def test_ids_are_unique_and_agree_with_the_tags():
    cases = list(all_cases())
    assert len({case.id for case in cases}) == len(cases) == 56
    for case in cases:
        assert re.fullmatch(r"\w+\[(static|dynamic|generate)\]", case.id)
        assert "model" in case.tags
        assert ("dynamic" in case.tags) == case.id.endswith("[dynamic]")


def test_the_smoke_tier_has_one_model():
    assert [case.id for case in all_cases() if case.smoke] == ["tiny_convnet[static]"]


def test_importing_the_cases_loads_no_model_library():
    heavy = {"torchvision", "torchaudio", "timm", "transformers", "huggingface_hub", "skimage", "sklearn", "PIL"}
    script = f"import sys, {', '.join(MODULES)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert heavy & set(loaded) == set()


def test_a_missing_package_names_the_mend(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    (case,) = (case for case in all_cases() if case.id == "resnet50[static]")
    with pytest.raises(Unavailable, match=r'torchvision.* is not installed: run `pip install "\.\[models\]"`'):
        case.build()


@pytest.mark.parametrize(
    ("case_id", "shapes"),
    [
        ("tiny_convnet[static]", [(1, 3, 16, 16)]),
        ("mobilenet_v3_small[static]", [(1, 3, 64, 64)]),
        ("squeezenet1_1[dynamic]", [(1, 3, 128, 128), (1, 3, 64, 64), (1, 3, 96, 64)]),
        ("conformer[static]", [(32, 1, 80)]),
        ("transformer_encoder[dynamic]", [(16, 1, 128), (8, 1, 128), (12, 1, 128)]),
        ("kv_cache_decoder[dynamic]", [(1, 6), (1, 1), (1, 3), (1, 1)]),
    ],
)
@torch.no_grad()
def test_one_exported_program_serves_every_sample(case_id, shapes):
    subject, eager = build(case_id), build(case_id).module
    assert [sample[0].shape for sample in subject.samples] == shapes
    program = torch.export.export(subject.module, subject.samples[0], dynamic_shapes=subject.dynamic_shapes).module()
    for sample in subject.samples:
        torch.testing.assert_close(program(*sample), eager(*sample))


@pytest.mark.parametrize("case_id", ["kv_cache_decoder[static]", "kv_cache_decoder[dynamic]"])
@torch.no_grad()
def test_the_decoder_remembers_earlier_calls(case_id):
    subject = build(case_id)
    assert not any(cache.any() for cache in subject.module.buffers())
    steps = [subject.module(*sample) for sample in subject.samples]

    text = torch.cat([tokens for tokens, _ in subject.samples], dim=1)
    at_once = build(case_id).module(text, torch.arange(text.shape[1]))
    torch.testing.assert_close(torch.cat(steps, dim=1), at_once)

    forgetful = build(case_id).module(*subject.samples[-1])
    assert (forgetful - steps[-1]).norm() > 0.1 * steps[-1].norm()
