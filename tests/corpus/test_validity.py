"""What holds of the cases once they are built."""

import random
from collections.abc import Iterator

import pytest
import torch
from torch.utils import _pytree as pytree

from etsuite.cases.case import ZERO_OUTPUT, Case, case_seed
from etsuite.flow.definition import TestFlow
from etsuite.operator_facts import short_op
from etsuite.pipeline.execute import execute
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.reports.results.record import Result
from etsuite.steps.eager import call_model

pytestmark = pytest.mark.slow

NO_BACKEND = TestFlow("export", backend="none")
WITHOUT_A_CASE = {
    "aten.rand.default": "random",
    "aten.randn.default": "random",
    "aten.randperm.default": "random",
    "aten.sym_is_contiguous.default": "symbolic",
    "aten.sym_numel.default": "symbolic",
    "aten.sym_size.int": "symbolic",
    "aten.sym_storage_offset.default": "symbolic",
    "aten.sym_stride.int": "symbolic",
    "aten.atan2.out": "export turns it into the functional overload",
}


def export(case: Case) -> Result:
    return execute(Job(case, NO_BACKEND, stages=DEFAULT_STAGES[:2]))


def forward_core_overloads() -> Iterator[str]:
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and "backward" not in name:
            packet, _, overload = name.partition(".")
            if torch.Tag.core in (op := getattr(getattr(torch.ops.aten, packet), overload or "default")).tags:
                yield str(op)


def test_every_case_runs_in_eager_and_its_tags_foretell_zeros_and_nans(corpus: dict[str, Case]) -> None:
    wrong = []
    for case in corpus.values():
        torch.default_generator.manual_seed(case_seed(0, case.id))
        subject = case.build()
        calls = zip(subject.methods or ["forward"] * len(subject.samples), subject.samples, strict=True)
        leaves = pytree.tree_leaves([call_model(getattr(subject.module, name), [sample]) for name, sample in calls])
        outputs = [leaf for leaf in leaves if leaf.numel()]
        if (bool(outputs) and not any(out.any() for out in outputs)) != (ZERO_OUTPUT in case.tags):
            wrong.append((case.id, ZERO_OUTPUT))
        if "nonfinite" not in case.tags and not all(out.isfinite().all() for out in outputs):
            wrong.append((case.id, "nonfinite"))
    assert wrong == []


def test_a_sample_of_the_cases_exports(corpus: dict[str, Case]) -> None:
    chosen = random.Random(0).sample(sorted(corpus), 60)
    programs = []
    stages = (*DEFAULT_STAGES[:2], ("keep", lambda trial: programs.append(trial.float_export.methods)))
    results = [execute(Job(corpus[name], NO_BACKEND, stages=stages)) for name in chosen]
    # A job that passes all its stages, and has none that judges it, is `not_run`.
    assert [(result.case, result.verdict, result.message) for result in results if result.verdict != "not_run"] == []
    kinds = [set(map(type, by_method.values())) for by_method in programs]
    assert kinds == [{torch.export.ExportedProgram}] * len(chosen)


def test_every_forward_core_overload_is_in_an_exported_case_or_has_a_reason(corpus: dict[str, Case]) -> None:
    core = set(forward_core_overloads())
    assert len(core) > 180
    # Exporting is the cost, so each declaration's first case of a kind is tried before any second one.
    first = {(case.id.partition("[")[0], "scalar" in case.tags): case for case in reversed(corpus.values())}
    untried = {case.id: case for case in (*reversed(first.values()), *corpus.values())}
    missing = core - WITHOUT_A_CASE.keys()
    for overload in sorted(missing):
        for case in [case for case in untried.values() if short_op(overload) in map(short_op, case.ops)]:
            if overload in missing:
                missing -= {*export(untried.pop(case.id)).ops}
    assert sorted(missing) == []
