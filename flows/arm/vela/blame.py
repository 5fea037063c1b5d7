"""What Arm's dialect does with an Ethos-U delegate: it finds Vela's fault in it, and lists Vela's files."""

import importlib.metadata
import shlex
from collections.abc import Sequence
from typing import Any

from executorch.backends.arm import arm_vela

from etsuite.explain.capture.source import code_of
from etsuite.explain.explanation import Explanation, Miscompilation
from etsuite.flow.definition import Trial
from etsuite.flows.arm import tosa_graph
from etsuite.flows.arm.emulator.blob import external_keys, read_blob
from etsuite.flows.arm.emulator.errors import BadBlob, NotModelled
from etsuite.flows.arm.ethos_u import fast_scratch_size
from etsuite.flows.arm.lowering import vela_input
from etsuite.flows.arm.runner import VELA
from etsuite.flows.arm.vela.comparison import settings
from etsuite.flows.arm.vela.compiling import MODEL, command_line, compile_graph, read_output
from etsuite.flows.arm.vela.failure import Bench, Failure, Kind
from etsuite.flows.arm.vela.report import report_files
from etsuite.flows.arm.vela.shrinking import shrink
from etsuite.reports.results.record import Culprit
from etsuite.reports.results.text import count, some
from etsuite.steps.delegate_models import compile_specs_of, in_memory_order

_SHARE_OF_LIMIT = 0.25  # of the case's time limit: what one compilation may take, and what the search may
_PARTS = ("stream", "weights", "scratch_size", "inputs", "outputs")  # of a blob


def look_inside(trial: Trial, delegate: Any, calls: Sequence[Sequence[Any]]) -> Explanation | None:
    """Check that the blob is what Vela wrote, and then that Vela's program computes the TOSA graph."""
    specs, seconds = compile_specs_of(delegate), _SHARE_OF_LIMIT * trial.time_limit
    data, flags = vela_input(trial.workdir, specs), _flags(delegate)
    if misfit := _packing_fault(trial, bytes(delegate.processed_bytes)):
        sentence = f"Suspected: this code packs Vela's output into the delegate's blob, and {misfit}."
        return Explanation(culprit=code_of(arm_vela.vela_compile), sentence=sentence)
    compiled = compile_graph(data, flags, seconds)
    if compiled is None:
        return None
    graph = tosa_graph.read(data)
    for inputs in calls:
        try:
            values = tosa_graph.all_values(data, inputs)
        except RuntimeError:  # the reference model rejects the graph, and Vela is not to blame for that
            return None
        values.update(zip(graph.inputs, (in_memory_order(tensor).numpy() for tensor in inputs), strict=True))
        bench = Bench(flags, fast_scratch_size(specs), values, seconds)
        if whole := bench.judge(graph, compiled):
            return _explanation(whole, *shrink(whole, bench, seconds), bench)
    return None


def files(trial: Trial, delegate: Any) -> dict[str, bytes]:
    """Return Vela's command line, as a script that finds the TOSA file beside it, and Vela's listing."""
    command = command_line(_flags(delegate)).replace(shlex.quote(MODEL), '"${0%.vela.sh}.tosa"', 1)
    made = {".vela.sh": f"#!/bin/sh\n{command}\n".encode()}
    data = vela_input(trial.workdir, compile_specs_of(delegate))
    if compiled := compile_graph(data, _flags(delegate), _SHARE_OF_LIMIT * trial.time_limit):
        made[".listing.txt"] = compiled.listing.encode()
    return made


def _flags(delegate: Any) -> list[str]:
    return compile_specs_of(delegate)["compile_flags"].decode().split()


def _packing_fault(trial: Trial, data: bytes) -> str:
    """Say how a blob differs from the nearest of Vela's outputs, if it is none of them."""
    try:
        if external_keys(data):
            return ""
        blob = read_blob(data)
        outputs = list(map(read_output, trial.workdir.glob("*/output/*_vela.npz")))
    except BadBlob as error:
        return str(error)
    except NotModelled:
        return ""
    differences = [[part for part in _PARTS if getattr(blob, part) != getattr(made, part)] for made in outputs]
    nearest = min(differences, key=len, default=[])
    return f"the blob differs from what Vela wrote in its {' and '.join(nearest)}" if nearest else ""


def _explanation(whole: Failure, smallest: Failure, is_smallest: bool, bench: Bench) -> Explanation:
    from ethosu.vela import vela

    graph, operator, operation = smallest.graph, smallest.operator, smallest.operation
    found = Miscompilation(
        compiler=f"{VELA} {importlib.metadata.version('ethos-u-vela')}",
        command=command_line(bench.flags),
        problem=smallest.problem,
        operator=operator.kind,
        result=operator.outputs[0],
        attributes=operator.attributes,
        operation=operation.name if operation else "",
        registers=dict(operation.command.registers) if operation else {},
        settings=settings(graph, operator, operation) if operation else [],
        in_whole_program=[each.name for each in whole.operations_of(operator)],
        is_smallest=is_smallest,
    )
    # Only a lost output shows without the emulator, which could itself be wrong.
    confirmed = smallest.kind is Kind.LOST_OUTPUT
    explanation = Explanation(
        culprit=Culprit(VELA, code_of(vela.main).file, code_of(vela.main).line, confirmed),
        sentence=f"{'Confirmed' if confirmed else 'Suspected'}: {_sentence(whole, smallest, found)}",
        nodes=graph.lines(),
        miscompiled=found,
        files=report_files(smallest, found, bench.values),
    )
    if found.in_whole_program and graph is not whole.graph:
        explanation.notes.append(f"In the whole delegate, that operator became {some(found.in_whole_program)}.")
    if not is_smallest:
        explanation.notes.append("The search was stopped early, or the graph has branches. It may be cut further.")
    return explanation


def _sentence(whole: Failure, smallest: Failure, found: Miscompilation) -> str:
    kept, total = len(smallest.graph.computing), count(len(whole.graph.computing), "TOSA operator")
    part = f"With {kept} of the delegate's {total}" if smallest is not whole else f"With the delegate's {total}"
    if smallest.kind is Kind.LOST_OUTPUT:
        what = f"{VELA} leaves the result of {found.operator} out of its program."
    elif found.operation:
        what = f"{VELA} compiles {found.operator} wrongly, in {found.operation}."
    else:
        what = f"{VELA} compiles the graph that ends at {found.operator} wrongly."
    return f"{what} {part}, {smallest.problem}."
