"""The runners of Arm's programs, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from etsuite.flow.definition import Runner, Trial
from etsuite.flow.products import Objection
from etsuite.flow.progress import Stop
from etsuite.flow.runners import DelegateModel, HostRuntime, ran_in_runtime, run_on
from etsuite.flows.arm import vgf
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.ethos_u import CrossCheck, EmulatedDelegate, compiler_flag
from etsuite.flows.arm.lowering import ETHOS_U, vela_input
from etsuite.flows.arm.reference_model import execute_tosa, load_tosa
from etsuite.reports.results.record import Culprit, Evidence, Result
from etsuite.steps.delegate_models import Delegate, Execute, compile_specs_of, run_graph_with_model, run_pte_with_model

EMULATOR, REFERENCE_MODEL = "etsuite Ethos-U emulator", "TOSA reference model"
VELA = "Vela"
TOSA = DelegateModel("TOSABackend", load_tosa, name=REFERENCE_MODEL)


@dataclass(frozen=True)
class ArmRunner:
    """Hands each program to the runner of its delegates, since a flow's compile spec is known only in its worker."""

    evidence: Evidence = "reference"
    has_host_kernels = True

    def _choose(self, trial: Trial) -> Runner:
        backends = {delegate.backend_id for delegate in trial.delegates}
        if vgf.BACKEND in backends:
            return vgf.SoftwareVulkan()
        if ETHOS_U not in backends:
            return TOSA
        return EthosURunner()

    def unavailable(self, trial: Trial) -> str | None:
        return self._choose(trial).unavailable(trial)

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        runner = self._choose(trial)
        trial.note_runner(runner)
        return run_on(runner, trial, samples)

    def step_for(self, result: Result) -> Callable[..., Any]:
        """A script holds the emulator only if Vela is to blame, since the emulator is long."""
        if vgf.BACKEND in result.backends:
            return HostRuntime.step
        if ETHOS_U not in result.backends:
            return TOSA.step_for(result)
        step = run_pte_on_ethos_u if ran_in_runtime(result) else run_graph_on_ethos_u
        is_vela = result.culprit is not None and result.culprit.name == VELA
        return partial(step, partial(load_checked, result.evidence == "emulator") if is_vela else load_vela_input)


def target_of(trial: Trial) -> str:
    """Return the NPU that the trial's program was compiled for, such as ethos-u55-128."""
    delegate = next(delegate for delegate in trial.delegates if delegate.backend_id == ETHOS_U)
    return compiler_flag(compile_specs_of(delegate), "accelerator-config").lower()


@dataclass(frozen=True)
class EthosURunner:
    """Runs Vela's output on the emulator. With the evidence `reference`, it runs only the TOSA graph that Vela read."""

    evidence: Evidence = "emulator"
    name: str = EMULATOR

    def unavailable(self, trial: Trial) -> str | None:
        return DelegateModel(ETHOS_U, EmulatedDelegate).unavailable(trial)

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        checked = CrossCheck(trial.workdir, emulates=self.evidence == "emulator")
        load = EmulatedDelegate if trial.is_shipped else checked.load
        try:
            outputs = DelegateModel(ETHOS_U, load).run(trial, samples)
        except NotModelled as error:
            trial.note_execution(evidence="none", runner="")
            raise Stop("lowered", _not_modelled(str(error))) from None
        except (BadBlob, IllegalProgram) as error:
            if trial.is_shipped and isinstance(error, BadBlob):
                raise Stop("invalid", str(error), at_fault="case") from None
            raise Stop("error", str(error), at_fault="backend", culprit=_vela()) from error
        if checked.difference:
            trial.note_execution(objection=Objection(checked.difference, _vela()))
        elif checked.not_modelled and checked.emulates:
            unproven = _not_modelled(checked.not_modelled)
            trial.note_execution(evidence="reference", runner=REFERENCE_MODEL, unproven=unproven)
        return outputs


def _not_modelled(what: str) -> str:
    return f"Vela's output was not run, since the emulator does not model {what}"


def _vela() -> Culprit:
    """Return Vela as a suspect: ExecuTorch packs its output. Its core is compiled, so the place is its entry."""
    from ethosu.vela import vela

    return Culprit(VELA, "ethosu/vela/vela.py", vela.main.__code__.co_firstlineno, confirmed=False)


# The steps of repro scripts. Their `load` takes the folder with Vela's files, and the delegate.


def run_pte_on_ethos_u(
    load: Callable[..., Execute], pte: bytes, samples: Any, workdir: Path, calls: Any
) -> list[list[Any]]:
    return run_pte_with_model(ETHOS_U, partial(load, workdir), pte, samples, workdir, calls)


def run_graph_on_ethos_u(load: Callable[..., Execute], program: Any, samples: Any, workdir: Path) -> list[list[Any]]:
    return run_graph_with_model(partial(load, workdir), program, samples)


def load_vela_input(workdir: Path, delegate: Delegate) -> Execute:
    """Load the TOSA graph that Vela read, for the reference model."""
    return partial(execute_tosa, vela_input(workdir, delegate.compile_specs))


def load_checked(emulates: bool, workdir: Path, delegate: Delegate) -> Execute:
    """Load Vela's output, and hold it to the TOSA graph."""
    checked = CrossCheck(workdir, emulates)
    execute = checked.load(delegate)

    def check(arguments: list[Any]) -> Sequence[Any]:
        outputs = execute(arguments)
        assert not checked.difference, checked.difference
        return outputs

    return check
