"""The two questions about a quantized output: does it match its graph, and is that graph still the model?"""

import dataclasses
import itertools
import math
from collections.abc import Iterable

import torch

from etsuite.oracle.chain_bounds import ChainBounds
from etsuite.oracle.finding import Finding, element, pooled, rms, snr_db
from etsuite.oracle.qdq import Lineage

DB_PER_BIT = 1.25
_IMPRECISE = 3.0  # bounds
_SMALLEST_PART = 3  # elements: fewer can all be near zero by chance


def is_one_operator(lineage: Lineage, step: float | None) -> bool:
    return bool(step) and lineage.roundings <= 2  # the input's rounding and the output's


def judge_agreement(
    actual: list[torch.Tensor],
    graph: list[torch.Tensor],
    model: list[torch.Tensor],
    lineage: Lineage,
    step: float | None,
) -> Finding:
    """One output over all samples, from the backend, the quantized graph and the float model."""
    got, wanted = pooled(actual, graph)
    if not (count := got.numel()):
        return Finding(ratio=0.0)
    error = got - wanted
    peak, bias = float(error.abs().max()), abs(float(error.mean()))
    if step and is_one_operator(lineage, step):
        # Half a step more than the one allowed, since steps are counted in floating point.
        checks = {
            f"is {peak / step:.3g} steps from the quantized graph": peak / (1.5 * step),
            f"is biased by {bias / step:.3g} steps": bias / (step * (0.3 + 1.5 / math.sqrt(count))),
        }
    else:
        loss = torch.sub(*pooled(graph, model))
        # A few elements can match the float model by luck, so the noise is at least that of one rounding.
        noise = max(rms(loss), (step or rms(wanted) / 2 ** (lineage.bits or 8)) / 2, torch.finfo(torch.float32).tiny)
        step = step or 0.0
        drift = max(step, noise / 2) + 3 * rms(error - error.mean()) / math.sqrt(count)
        checks = {
            f"is {rms(error) / noise:.3g} times the quantization noise from the quantized graph": rms(error)
            / max(2 * noise, 1.5 * step),
            f"has an element {peak / noise:.3g} times the quantization noise from the quantized graph": peak
            / max(8 * noise, 2 * float(loss.abs().max()) if loss.numel() else 0.0),
            f"is biased by {bias / noise:.3g} times the quantization noise": bias / (1.01 * drift),
        }
    return _worst_check(checks, actual, graph)


def judge_chain(
    actual: list[torch.Tensor],
    graph: list[torch.Tensor],
    other_roundings: Iterable[list[torch.Tensor]],
    bits: int,
    step: float | None,
) -> Finding:
    """Against the bounds of this very graph: how far the output moves when roundings near a tie go the other way.

    Each of those runs can only widen the bounds, so they are taken only until the output is within them.
    """
    got, wanted = pooled(actual, graph)
    if not got.numel():
        return Finding(ratio=0.0)
    step = step or max(float(wanted.abs().max()) / 2 ** (bits - 1), torch.finfo(torch.float32).tiny)
    error, bounds = (got - wanted) / step, ChainBounds(wanted, bits)
    finite = torch.stack([torch.cat([t.reshape(-1) for t in side]).isfinite() for side in (actual, graph)]).all(0)
    for run in itertools.chain([graph], other_roundings):
        if [tensor.shape for tensor in run] == [tensor.shape for tensor in graph]:
            moved = torch.cat([tensor.double().reshape(-1) for tensor in run])[finite] - wanted
            bounds.widen(moved.nan_to_num(0.0, 0.0, 0.0) / step)
        measures = bounds.measure(error)
        if all(size <= bound for size, bound in measures.values()):
            break
    checks = {
        f"{text.format(size)} away from the quantized graph, where its roundings explain {bound:.3g}": size / bound
        for text, (size, bound) in measures.items()
    }
    return _worst_check(checks, actual, graph)


def _worst_check(checks: dict[str, float], actual: list[torch.Tensor], graph: list[torch.Tensor]) -> Finding:
    """`checks` has each complaint, with its error over its bound."""
    message, ratio = max(checks.items(), key=lambda check: check[1])
    worst = _worst_element(actual, graph, list(map(_errors, actual, graph)))
    if ratio <= 1:
        return Finding(ratio=ratio, worst=worst)
    return Finding("imprecise" if ratio <= _IMPRECISE else "mismatch", f"the result {message}", ratio, worst)


def _worst_element(actual: list[torch.Tensor], expected: list[torch.Tensor], errors: list[torch.Tensor]) -> str:
    """Over all samples."""
    n = max(range(len(errors)), key=lambda n: float(errors[n].max()))
    return element(actual[n], expected[n], errors[n])


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (actual.double() - expected.double()).abs().nan_to_num(0.0, 0.0, 0.0)


def _loss(graph: list[torch.Tensor], model: list[torch.Tensor], bits: int) -> Finding:
    if model[0].dtype == torch.bool:
        quantized, right = pooled(graph, model)
        share = float((quantized == right).double().mean())
        lost, message = share < 0.75, f"the quantized graph agrees with the float model in {share:.0%} of elements"
    else:
        snr, floor = snr_db(*pooled(graph, model)), DB_PER_BIT * bits
        lost, message = snr < floor, f"the quantized graph is {snr:.1f} dB from the float model, under {floor:g} dB"
    return Finding("quant_loss", message, in_quantized_graph=True) if lost else Finding()


def judge_loss(graph: list[torch.Tensor], model: list[torch.Tensor], bits: int) -> Finding:
    if (finding := _loss(graph, model, bits)).verdict == "pass":
        return finding
    return dataclasses.replace(finding, worst=_worst_element(graph, model, list(map(_errors, graph, model))))


def judge_parts(graph: list[torch.Tensor], model: list[torch.Tensor], parts: list[torch.Tensor], bits: int) -> Finding:
    """The loss of each part of a joined output. Parts that are too small to judge alone are taken together."""
    sizes = torch.cat([numbers.reshape(-1) for numbers in parts]).bincount()
    groups = [[number] for number, size in enumerate(sizes.tolist()) if size >= _SMALLEST_PART]
    small = [number for number, size in enumerate(sizes.tolist()) if 0 < size < _SMALLEST_PART]
    for group in [*groups, small] if sizes[small].sum() >= _SMALLEST_PART else groups:
        masks = [torch.isin(numbers, torch.tensor(group)) for numbers in parts]
        own = [[tensor[mask] for tensor, mask in zip(side, masks, strict=True)] for side in (graph, model)]
        if (finding := _loss(own[0], own[1], bits)).verdict != "pass":
            errors = [_errors(*pair) * mask for *pair, mask in zip(graph, model, masks, strict=True)]
            which = f"part {group[0] + 1}" if len(group) == 1 else "the small parts"
            message = f"in {which} of the {len(sizes)} that were joined, {finding.message}"
            return dataclasses.replace(finding, message=message, worst=_worst_element(graph, model, errors))
    return Finding()
