"""The two questions about a quantized output: does it match its graph, and is that graph still the float model?

Each function takes one output over all samples: `actual` from the backend, `graph` from the quantized graph in
eager mode, and `model` from the float model. A `step` comes from `step_of`, if the output's scale is a constant.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable

import torch

from etsuite.oracle.finding import Finding, as_vector, describe_worst, pooled, rms, snr_db
from etsuite.oracle.qdq import Lineage

Samples = list[torch.Tensor]  # one output, for each sample
Checks = dict[str, float]  # each possible complaint, with its error over its bound

_IMPRECISE = 3.0  # bounds. Beyond that, it is a mismatch
_TINY = torch.finfo(torch.float32).tiny

# For chains.
_MARGIN = 1.5  # over the furthest of the runs with other roundings
_SHARED_MOVE = 0.25  # of what the furthest element moved, rounded up to whole steps
_NOISE_OF_TIES = 0.6  # steps RMS: what is beyond this has been amplified
_PEAK_OF_NOISE = 4  # times its RMS

# For a layer that is judged by share: two roundings of a scale to bfloat16, in which a backend may store one.
_LEAST_SHARE = 2.0**-7

# For the loss.
DB_PER_BIT = 1.25  # the floor, for each bit of the narrowest type
_AGREEING_BOOLEANS = 0.75  # the floor for a boolean output, as a share of its elements
_SMALLEST_PART = 3  # elements: fewer can all be near zero by chance


def step_of(graph: Samples, scale: float) -> float:
    """Return the distance between two values that an output can have. Float16 cannot hold every step of 16 bits."""
    [values] = pooled(graph)
    largest = float(values.abs().max()) if values.numel() else 0.0
    spacing = torch.finfo(graph[0].dtype).eps * 2.0 ** math.floor(math.log2(max(largest, _TINY)))
    return max(scale, spacing)


def is_one_operator(lineage: Lineage, step: float | None) -> bool:
    """Return whether an output has a static scale, and was rounded only as an operator's input and as its output."""
    return bool(step) and lineage.roundings <= 2


def judge_agreement(actual: Samples, graph: Samples, model: Samples, lineage: Lineage, step: float | None) -> Finding:
    """Judge the backend against the quantized graph: in steps for one operator, and else by the quantization noise."""
    got, wanted = pooled(actual, graph)
    if not got.numel():
        return Finding(ratio=0.0)
    if step and is_one_operator(lineage, step):
        checks = _checks_in_steps(got - wanted, step)
    else:
        loss = torch.sub(*pooled(graph, model))
        # A few elements can match the float model by luck, so the noise is at least that of one rounding.
        likely_step = step or rms(wanted) / 2 ** (lineage.bits or 8)
        noise = max(rms(loss), likely_step / 2, _TINY)
        checks = _checks_by_noise(got - wanted, loss, noise, step or 0.0)
    return _worst_check(checks, actual, graph)


def _checks_in_steps(error: torch.Tensor, step: float) -> Checks:
    """Allow each element one step, and their mean 0.3 steps plus its sampling error."""
    peak = float(error.abs().max())
    bias = abs(float(error.mean()))
    peak_bound = 1.5 * step  # half a step more than is allowed, since steps are counted in floating point
    bias_bound = step * (0.3 + 1.5 / math.sqrt(error.numel()))
    return {
        f"is {peak / step:.3g} steps from the quantized graph": peak / peak_bound,
        f"is biased by {bias / step:.3g} steps": bias / bias_bound,
    }


def _checks_by_noise(error: torch.Tensor, loss: torch.Tensor, noise: float, step: float) -> Checks:
    """Allow errors of about the size that quantizing made itself. `loss` is the graph less the float model."""
    spread = rms(error)
    peak = float(error.abs().max())
    bias = abs(float(error.mean()))
    largest_loss = float(loss.abs().max()) if loss.numel() else 0.0
    sampling_error = 3 * rms(error - error.mean()) / math.sqrt(error.numel())
    spread_bound = max(2 * noise, 1.5 * step)
    peak_bound = max(8 * noise, 2 * largest_loss)
    bias_bound = 1.01 * (max(step, noise / 2) + sampling_error)
    unit = "times the quantization noise"
    return {
        f"is {spread / noise:.3g} {unit} from the quantized graph": spread / spread_bound,
        f"has an element {peak / noise:.3g} {unit} from the quantized graph": peak / peak_bound,
        f"is biased by {bias / noise:.3g} {unit}": bias / bias_bound,
    }


def judge_chain(
    actual: Samples, graph: Samples, other_roundings: Iterable[Samples], bits: int, step: float | None
) -> Finding:
    """Judge the backend by how far this very graph moves when its roundings near a tie go the other way.

    Each of those runs can only widen the bounds, so they are taken only until the output is within them.
    """
    got, wanted = pooled(actual, graph)
    if not got.numel():
        return Finding(ratio=0.0)
    step = step or max(float(wanted.abs().max()) / 2 ** (bits - 1), _TINY)
    error = (got - wanted) / step
    bounds = _ChainBounds(wanted, bits)
    finite = as_vector(actual).isfinite() & as_vector(graph).isfinite()
    shapes = [tensor.shape for tensor in graph]
    for run in itertools.chain([graph], other_roundings):
        if [tensor.shape for tensor in run] == shapes:
            moved = as_vector(run)[finite] - wanted
            bounds.widen(moved.nan_to_num(0.0, 0.0, 0.0) / step)
        measures = bounds.measure(error)
        if all(size <= bound for size, bound in measures.values()):
            break
    checks = {
        f"{text.format(size)} away from the quantized graph, where its roundings explain {bound:.3g}": size / bound
        for text, (size, bound) in measures.items()
    }
    finding = _worst_check(checks, actual, graph)
    if finding.passes and finding.ratio:
        return dataclasses.replace(finding, ratio=None, has_no_margin=True)
    return finding


def judge_by_share(actual: Samples, graph: Samples, unrounded: Samples, step: float) -> Finding:
    """Judge a layer that a backend may round in its own way, as it does with a scale that it chooses at run time.

    Other roundings are noise, which leans neither with the signal nor against it. So a gain shows, however large
    that noise is. `unrounded` is the graph's result with no activation rounded.
    """
    got, wanted, exact = pooled(actual, graph, unrounded)
    size = rms(wanted)
    if not got.numel() or torch.equal(got, wanted):
        return Finding(ratio=0.0)
    size = size or rms(got)
    error, loss, signal = (got - wanted) / size, (exact - wanted) / size, wanted / size
    noise = max(rms(loss), step / size / 2)
    gain, peak = abs(float((error * signal).mean())), float(error.abs().max())
    by_chance = _PEAK_OF_NOISE * max(rms(loss * signal), noise) / math.sqrt(error.numel())
    gain_bound = _LEAST_SHARE + _MARGIN * abs(float((loss * signal).mean())) + by_chance
    peak_bound = max(8 * noise, 3 * float(loss.abs().max()), 2 * _LEAST_SHARE * float(signal.abs().max()))
    checks = {
        f"is {rms(error):.2%} of its size from the graph": rms(error) / max(2 * noise, _LEAST_SHARE),
        f"is scaled by {gain:.2%} against the graph": gain / gain_bound,
        f"has an element that is {peak:.2%} of its RMS from the graph": peak / peak_bound,
    }
    return _worst_check(checks, actual, graph)


class _ChainBounds:
    """How far one output of a chain may be from its graph. All sizes are in steps of the output's scale.

    The bounds start as those of a single operator, and each run with other roundings can widen them. In a deep
    network, one tie changes all later roundings. Then the errors are noise, and any element may be its peak.
    """

    def __init__(self, wanted: torch.Tensor, bits: int) -> None:
        centred = wanted - wanted.mean()
        self._signal = centred / (rms(centred) or 1.0)
        self._count = wanted.numel()
        self._bits = bits
        # The largest that any run had.
        self._rms = self._mean = self._gain = self._noise = 0.0
        self._elements = torch.zeros_like(wanted)

    def widen(self, moved: torch.Tensor) -> None:
        """Allow for one more run with other roundings. `moved` is that run less the graph."""
        self._noise = max(self._noise, rms(moved - moved.mean()) - _NOISE_OF_TIES)
        by_chance = _PEAK_OF_NOISE * self._noise / math.sqrt(self._count)
        self._rms = max(self._rms, rms(moved))
        self._mean = max(self._mean, abs(float(moved.mean())), by_chance)
        # A lean in the larger values alone looks like a gain.
        self._gain = max(self._gain, self._gain_of(moved), by_chance, self._mean / 2)
        self._elements = self._elements.maximum(moved.abs())

    def measure(self, error: torch.Tensor) -> dict[str, tuple[float, float]]:
        """Return each size of the error with its bound, under the words that describe it."""
        few = min(1.0, 0.02 + 2 / self._count)  # the share of elements that may be a step off, whatever the runs show
        lean = few + math.sqrt(few / self._count)
        multiplier = 2.0 ** (self._bits - 16)  # one of 16 bits is off by a step at the ends of a 16-bit range
        element_bounds = self._element_bounds()
        worst = int((error.abs() / element_bounds).argmax())
        return {
            "is {:.3g} steps RMS": (rms(error), math.sqrt(few) + _MARGIN * self._rms),
            "is on average {:.3g} steps": (abs(float(error.mean())), lean + _MARGIN * self._mean),
            "is scaled {:.3g} steps": (self._gain_of(error), lean + multiplier + _MARGIN * self._gain),
            "has an element {:.3g} steps": (abs(float(error[worst])), float(element_bounds[worst])),
        }

    def _gain_of(self, error: torch.Tensor) -> float:
        return abs(float((error * self._signal).mean()))

    def _element_bounds(self) -> torch.Tensor:
        """Return a bound for each element, from the furthest that it moved.

        A few runs can miss an element's worst case. So every element gets at least a quarter of the largest movement
        seen. Where the runs differ by noise of several steps, it gets all of that movement.
        """
        largest = round(float(self._elements.max()), 2)
        shared = max(math.ceil(largest * _SHARED_MOVE), _PEAK_OF_NOISE * self._noise)
        return 1.25 + _MARGIN * self._elements.clamp(min=min(largest, shared))


def _worst_check(checks: Checks, actual: Samples, graph: Samples) -> Finding:
    complaint, ratio = max(checks.items(), key=lambda check: check[1])
    worst = _worst_element(actual, graph, _errors(actual, graph))
    if ratio <= 1:
        return Finding(ratio=ratio, worst=worst)
    if ratio <= _IMPRECISE:
        return Finding("imprecise", f"the result {complaint}", ratio, worst)
    return Finding("mismatch", f"the result {complaint}", ratio, worst)


def _errors(actual: Samples, expected: Samples) -> Samples:
    """Return the size of each element's error, or 0 where that is not finite."""
    differences = [got.double() - wanted.double() for got, wanted in zip(actual, expected, strict=True)]
    return [difference.abs().nan_to_num(0.0, 0.0, 0.0) for difference in differences]


def _worst_element(actual: Samples, expected: Samples, errors: Samples) -> str:
    """Describe the element with the largest error in any sample."""
    sample = max(range(len(errors)), key=lambda sample: float(errors[sample].max()))
    return describe_worst(actual[sample], expected[sample], errors[sample])


def judge_loss(graph: Samples, model: Samples, bits: int) -> Finding:
    """Judge whether the quantized graph is still the float model."""
    finding = _loss(graph, model, bits)
    if finding.passes:
        return finding
    return dataclasses.replace(finding, worst=_worst_element(graph, model, _errors(graph, model)))


def judge_parts(graph: Samples, model: Samples, parts: Samples, bits: int) -> Finding:
    """Judge the loss in each part of a joined output. `parts` has the number of each element's part."""
    sizes = torch.cat([numbers.reshape(-1) for numbers in parts]).bincount().tolist()
    for group in _judged_together(sizes):
        masks = [torch.isin(numbers, torch.tensor(group)) for numbers in parts]
        finding = _loss(_masked(graph, masks), _masked(model, masks), bits)
        if finding.passes:
            continue
        which = f"part {group[0] + 1}" if len(group) == 1 else "the small parts"
        message = f"in {which} of the {len(sizes)} that were joined, {finding.message}"
        errors = [error * mask for error, mask in zip(_errors(graph, model), masks, strict=True)]
        return dataclasses.replace(finding, message=message, worst=_worst_element(graph, model, errors))
    return Finding()


def _judged_together(sizes: list[int]) -> list[list[int]]:
    """Return the parts in groups: each by itself, and one group of those that are too small for that."""
    groups = [[number] for number, size in enumerate(sizes) if size >= _SMALLEST_PART]
    small = [number for number, size in enumerate(sizes) if 0 < size < _SMALLEST_PART]
    if sum(sizes[number] for number in small) >= _SMALLEST_PART:
        groups.append(small)
    return groups


def _masked(tensors: Samples, masks: Samples) -> Samples:
    return [tensor[mask] for tensor, mask in zip(tensors, masks, strict=True)]


def _loss(graph: Samples, model: Samples, bits: int) -> Finding:
    quantized, right = pooled(graph, model)
    if model[0].dtype == torch.bool:
        share = float((quantized == right).double().mean())
        is_lost = share < _AGREEING_BOOLEANS
        message = f"the quantized graph agrees with the float model in {share:.0%} of elements"
    else:
        snr, floor = snr_db(quantized, right), DB_PER_BIT * bits
        is_lost = snr < floor
        message = f"the quantized graph is {snr:.1f} dB from the float model, under {floor:g} dB"
    if is_lost:
        return Finding("quant_loss", message, in_quantized_graph=True)
    return Finding()
