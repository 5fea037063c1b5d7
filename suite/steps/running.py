"""Running a program: on ExecuTorch's runtime, or as a graph in eager mode."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from etsuite.evaluator.core import Evaluator, call_graph, fresh

CallDelegate = Callable[[Any, Sequence[Any]], Sequence[Any]]
# The methods that one sample calls, each with the number of the sample's inputs that it takes. None takes all.
Calls = Sequence[tuple[str, int | None]]
DATA_FILE = "weights.ptd"  # in the case's folder, if its program keeps its weights outside


def load_pte(pte: bytes, workdir: Path | None = None) -> Any:
    from executorch.runtime import Runtime

    if workdir and (workdir / DATA_FILE).exists():
        return Runtime.get().load_program(pte, data_path=workdir / DATA_FILE)
    return Runtime.get().load_program(pte)


def run_pte(
    pte: bytes, samples: Iterable[Sequence[Any]], workdir: Path | None = None, calls: Calls = (("forward", None),)
) -> list[list[Any]]:
    """Return the flat outputs of each flat sample, from one loaded program."""
    program = load_pte(pte, workdir)
    # Loading a method sets the state that it shares, so all are loaded before the first is called.
    methods = [(program.load_method(name), count) for name, count in calls]
    rows = []
    for sample in samples:
        inputs = iter(sample)
        row = []
        for method, count in methods:
            row += method.execute(list(islice(inputs, count)))
        rows.append(row)
    return rows


def run_graph(program: Any, samples: Iterable[Sequence[Any]], call_delegate: CallDelegate | None = None) -> list[Any]:
    """Evaluates a lowered graph in eager mode, and hands each delegate with its inputs to `call_delegate`."""
    import torch

    def call(node: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if call_delegate and function is torch.ops.higher_order.executorch_call_delegate:
            return call_delegate(args[0], args[1:])
        return function(*args, **kwargs)

    def run(*arguments: Any) -> Any:
        return Evaluator(call=call).run(program.graph_module, arguments)

    returned = [spec.kind.name.startswith("USER_") for spec in program.graph_signature.output_specs]
    rows = call_graph(program, samples, run, fresh)
    return [[value for value, wanted in zip(values, returned, strict=True) if wanted] for values, _ in rows]
