"""A pluggable test suite for ExecuTorch backends. docs/api.md lists these names.

The imports below are for readers and type checkers. At run time each is made on first use, since the pytest plugin
loads into every pytest run, and must not bring torch with it. `etsuite run` imports this package before pytest does,
hence PYTEST_DONT_REWRITE.
"""

from typing import TYPE_CHECKING

from etsuite._lazy import lazy_exports

if TYPE_CHECKING:
    from etsuite.cases.case import Case, Cases, Subject, Unavailable
    from etsuite.cases.keywords import Keywords
    from etsuite.flow.command import Call, CommandRunner
    from etsuite.flow.definition import (
        DelegateFacts,
        Limit,
        LogPatterns,
        Option,
        Requirement,
        Runner,
        Stage,
        TestFlow,
        Trial,
        needs_module,
    )
    from etsuite.flow.options import with_options
    from etsuite.flow.passes import pass_flow
    from etsuite.flow.products import Lowering, Split
    from etsuite.flow.progress import Stop
    from etsuite.flow.runners import DelegateModel, HostRuntime, run_in_eager
    from etsuite.pipeline import checks
    from etsuite.pipeline.editing import Pipeline
    from etsuite.pipeline.stages import calibrate, float_module, lower_with
    from etsuite.plugin.fixture import TestRunner
    from etsuite.reports.results.record import Culprit, ReportError, Result
    from etsuite.reports.store.frame import load_results
    from etsuite.steps.delegate_models import Delegate
else:
    __getattr__ = lazy_exports(__name__)

__all__ = [
    "Call", "Case", "Cases", "CommandRunner", "Culprit", "Delegate", "DelegateFacts", "DelegateModel", "HostRuntime",
    "Keywords", "Limit", "LogPatterns", "Lowering", "Option", "Pipeline", "ReportError", "Requirement", "Result",
    "Runner", "Split", "Stage", "Stop", "Subject", "TestFlow", "TestRunner", "Trial", "Unavailable", "calibrate",
    "checks", "float_module", "load_results", "lower_with", "needs_module", "pass_flow", "run_in_eager", "with_options",
]  # fmt: skip
