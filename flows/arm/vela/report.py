"""Writes the files of a report for Vela's maintainers. Reading them takes Vela, NumPy and the TOSA reference model."""

import io
import re
from collections.abc import Mapping

import numpy as np

from etsuite.explain.explanation import Miscompilation, comparison_lines
from etsuite.flows.arm.vela.compiling import MODEL
from etsuite.flows.arm.vela.failure import Failure, Kind

_LISTING = "listing.txt"
_SHOWN_ELEMENTS = 64
_EVIDENCE = {
    Kind.LOST_OUTPUT: "`output_shape` in `output/model_vela.npz` has fewer rows than the graph has outputs.",
    Kind.ILLEGAL: "An emulator of the NPU found this in the command stream. It has not been seen on hardware.",
    Kind.WRONG_VALUES: "The wrong values are those of an emulator of the NPU. They have not been seen on hardware.",
}


def report_files(failure: Failure, found: Miscompilation, values: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    """Return the files by their names. `values` has those of the graph's tensors on the reference model."""
    graph = failure.graph
    arrays = {f"input_{at}.npy": (name, values[name]) for at, name in enumerate(graph.inputs)}
    for at, name in enumerate(graph.outputs):
        arrays[f"expected_{at}.npy"] = name, values[name]
        if name in failure.actual:
            arrays[f"actual_{at}.npy"] = name, failure.actual[name]
    return {
        "report.md": _text(failure, found, arrays).encode(),
        MODEL: failure.compiled.model,
        _LISTING: failure.compiled.listing.encode(),
        **{file: _saved(array) for file, (_, array) in arrays.items()},
    }


def _saved(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _text(failure: Failure, found: Miscompilation, arrays: Mapping[str, tuple[str, np.ndarray]]) -> str:
    size = "No operator at either end of it can go." if found.is_smallest else "It may be possible to cut it further."
    parts = [
        f"# {found.compiler} compiles {found.operator} wrongly for {failure.compiled.blob.target}",
        f"With the graph below, {found.problem}. {_EVIDENCE[failure.kind]}",
        f"## The graph\n\nThis is `{MODEL}`. {size}",
        _block("\n".join(failure.graph.lines())),
        "## To compile it",
        _block(found.command, "sh"),
        f"`{_LISTING}` is what that printed.",
    ]
    if found.operation:
        parts += [f"## The registers\n\nThey are those of {found.operation}, by its offset in the listing."]
        parts += [_block("\n".join(comparison_lines(found))), "In the listing, these commands lead up to it:"]
        parts += [_block(_commands(failure))]
    parts += ["## The values\n\nThe expected ones are those of the TOSA reference model. `numpy.load` reads the files."]
    for file, (name, array) in arrays.items():
        start = ", ".join(map(str, array.ravel()[:_SHOWN_ELEMENTS].tolist())) + ", ..." * (array.size > _SHOWN_ELEMENTS)
        parts.append(f"`{file}` is `{name}`, {failure.graph.tensors[name]}:\n\n{_block(start)}")
    return "\n\n".join(parts) + "\n"


def _commands(failure: Failure) -> str:
    """Return the lines of the listing from the comment that opens the operation to the command that starts it."""
    assert failure.operation
    lines = failure.compiled.listing.splitlines()
    offset = f"{failure.operation.command.position:#08x}:"
    end = next((at for at, line in enumerate(lines) if line.startswith(offset)), None)
    if end is None:
        return f"The listing has no command at {offset[:-1]}."
    start = max((at for at in range(end) if lines[at].startswith("//")), default=end)
    return "\n".join(lines[start : end + 1])


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}\n{fence}"
