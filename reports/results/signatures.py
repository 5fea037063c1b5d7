"""What stays the same in the messages of one error, from case to case and from machine to machine."""

import re
from functools import lru_cache

from etsuite.reports.results.record import WRONG_NUMBERS, Result
from etsuite.reports.results.text import first_line

WRONG_VALUES = "wrong values"  # in outputs of the right number, shape and dtype
_SIGNATURE_LENGTH = 100  # further on, messages tend to quote the graph
_PARTICULARS = [
    (re.compile(pattern), placeholder)
    for pattern, placeholder in [
        (r"(?:[A-Za-z]:)?(?:[/\\][\w.+-]+){2,}", "_"),  # paths
        (r"\b0x[0-9a-fA-F]+\b|\b[0-9a-f]{12,}\b", "_"),  # addresses and hashes
        (r"(?<!\w)'[^']*'|\"[^\"]*\"|`[^`]*`", "_"),  # quoted names
        (r"\b(?:aten|torch|executorch|prims?|dim_order_ops|quantized_decomposed)(?:::|[._])[\w.:]*\w", "_"),
        # Operators of any other namespace, and their nodes: dialect.MUL, dialect::negate.default, dialect_mul_default.
        (r"\b[a-z]\w*(?:::|\.)(?:[A-Z][A-Z0-9_]+(?:\.\w+)?|\w+\.(?:default|out))\b|\b[a-z]\w*_default\b", "_"),
        (r"\b(?:b?float|u?int|fp|bf|complex)\d+(?:_t)?\b|\b(?:Half|BFloat16|Float|Double|Long|Int|Short)\b", "_"),
        (r"\b(?:Char|Byte|[Bb]ool)\b", "_"),
        (r"(?<=for )[A-Z][A-Z0-9_]+\b", "_"),  # operators, as compilers spell them
        (r"%[\w.]+|\b[a-z]\w*_\d+\b|\bgetitem\b|\b[su]\d+\b", "_"),  # graph nodes and symbols
        (r"\b[pbc]_\w+", "_"),  # parameters, buffers and constants, as export names them
        (r"(?<![A-Za-z])[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?|-?\b(?:inf|nan)\b", "_"),
        (r"[\[(][_,\s]*[\])]|_(?:\s*[,x]\s*_)+", "_"),  # shapes of any rank
        (r"_+", "_"),
    ]
]


@lru_cache(maxsize=4096)
def signature(message: str) -> str:
    """A message without its particulars: numbers, shapes, dtypes, names, paths and addresses."""
    text = first_line(message)[: 5 * _SIGNATURE_LENGTH]
    for pattern, placeholder in _PARTICULARS:
        text = pattern.sub(placeholder, text)
    return " ".join(text.split())[:_SIGNATURE_LENGTH]


def fingerprint(result: Result) -> str:
    """Say what kind of failure a result is, in words that are the same from run to run.

    It is empty for a timeout and for a flaky case, whose messages are chance.
    """
    if result.verdict == "unmet":
        # The verdict stands in the place of `fallback` and `lowered` too. The braces keep a part from matching.
        states = {"with no delegate": not result.delegates, "without running": result.evidence == "none"}
        words = [*sorted(result.unmet), *(state for state, holds in states.items() if holds)]
        return f"misses {{{', '.join(words)}}}"
    if result.verdict in WRONG_NUMBERS:
        # These messages say how far off the numbers are, and that is for the figures to hold.
        where = f", in {result.layer}" if result.layer else ""
        if result.unequal_elements:
            return f"{WRONG_VALUES}, unequal{where}"
        if result.bound_ratio is not None or result.snr_db is not None:
            return f"{WRONG_VALUES}, out of bounds{where}"
        return signature(result.message).strip()
    if result.verdict == "error" and result.culprit:
        return f"{result.culprit.name}: {signature(result.message).strip()}"
    if result.verdict in ("error", "crash", "invalid"):
        return signature(result.message).strip()
    return ""


def has_message(result: Result, text: str) -> bool:
    """Whether the text is a part of the result's message or of its fingerprint."""
    return text in result.message or text in fingerprint(result)
