"""What holds of the corpus as a list, before any case is built."""

import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

from etsuite.cases.case import Case
from etsuite.operators._smoke import SMOKE

# Expectations and run history are keyed by id, so an id that was released must stay.
RELEASED = Path(__file__).with_name("released_ids.txt")
AXES = {
    "layout": ["channels_last"],
    "rank and size": ["rank0", "unbatched", "size1", "empty", "high_rank"],
    "operand form": ["constant", "scalar"],
    "dtype": ["float16", "bfloat16", "float64", "int8", "int32", "bool", "mixed_dtype"],
    "values": ["large_int", "offset", "negative_index", "ties", "nonfinite"],
    "chains": ["chain"],
    "sharing and state": ["shared", "state"],
    "dynamic shapes": ["dynamic"],
}
_LIST_EVERYTHING = """
import importlib, pkgutil, sys
from torch.utils._python_dispatch import TorchDispatchMode
import etsuite.operators
from etsuite.cases.catalogue import cases_in

class NoTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, *_, **__):
        sys.exit(f"listing the cases ran {func}")

names = [m.name for m in pkgutil.iter_modules(etsuite.operators.__path__) if not m.name.startswith("_")]
with NoTensors():
    modules = [importlib.import_module(f"etsuite.operators.{name}") for name in (*names, "_opinfo")]
    print(*(case.id for module in modules for value in vars(module).values() for case in cases_in(value)))
assert "torch.testing._internal.common_methods_invocations" not in sys.modules
"""


def test_there_are_at_least_3000_cases_and_no_two_share_an_id(
    families: dict[str, list[Case]], corpus: dict[str, Case]
) -> None:
    assert len(corpus) == sum(map(len, families.values())) >= 3000


def test_every_released_id_still_exists(corpus: dict[str, Case]) -> None:
    families = map(str.split, RELEASED.read_text().splitlines())
    released = {f"{name}[{label}]" for name, *labels in families for label in labels}
    assert len(released) > 4000
    assert sorted(released - corpus.keys()) == []


@pytest.mark.slow
def test_a_fresh_process_lists_the_same_ids_and_builds_no_tensor(corpus: dict[str, Case]) -> None:
    listing = subprocess.run([sys.executable, "-c", _LIST_EVERYTHING], capture_output=True, text=True)
    assert listing.returncode == 0, listing.stderr
    assert [name for name in listing.stdout.split() if not name.startswith("opinfo.")] == list(corpus)


def test_every_case_can_be_sent_to_a_worker(corpus: dict[str, Case]) -> None:
    assert [case.id for case in cloudpickle.loads(cloudpickle.dumps(list(corpus.values())))] == list(corpus)


def test_every_case_names_its_operators(corpus: dict[str, Case]) -> None:
    assert [name for name, case in corpus.items() if not case.ops] == []
    assert {"conv2d", "convolution", "softmax"} == set(corpus["conv2d_then[softmax_channels]"].ops)


def test_the_smoke_tier_is_small_and_names_only_real_cases(corpus: dict[str, Case]) -> None:
    smoke = {name for name, case in corpus.items() if case.smoke}
    assert {name for name in smoke if not name.startswith("dense[")} == SMOKE
    assert 200 <= len(smoke) < 230


def test_the_smoke_tier_reaches_every_family(families: dict[str, list[Case]]) -> None:
    assert [family for family, cases in families.items() if not any(case.smoke for case in cases)] == []


@pytest.mark.parametrize("axis", AXES)
def test_the_smoke_tier_touches_every_axis(corpus: dict[str, Case], axis: str) -> None:
    assert set(AXES[axis]) - {tag for name in SMOKE for tag in corpus[name].tags} == set()


SEVERAL_OPERATORS = ("chains", "graphs", "calling", "dense", "fusions", "found")


@pytest.mark.parametrize("tags", [{"channels_last"}, {"channels_last", "size1"}], ids=["alone", "with_size_1"])
def test_channels_last_meets_every_operator_that_is_tried_at_rank_4(families: dict[str, list[Case]], tags) -> None:
    cases = [case for family, found in families.items() if family not in SEVERAL_OPERATORS for case in found]
    plain = {case.id.partition("[")[0]: case for case in reversed(cases)}
    rank4 = [
        c for c in plain.values() if any(len(t.shape) == 4 and t.role == "input" for t in c.build.__self__.tensors)
    ]
    met = {case.ops for case in cases if tags <= case.tags}
    assert len(rank4) > 200
    assert [case.id for case in rank4 if not any(case.ops[0] in ops for ops in met)] == []
