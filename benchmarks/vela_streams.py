"""Shows from Vela's command streams that the cases which are aimed at a compiler reach what they are meant to.

    python benchmarks/vela_streams.py FOLDER

vela_programs.py fills FOLDER. For each thing that a stream can show, this prints how many cases show it with each NPU's
default setting and with tight memory.
"""

import sys
from collections import Counter, defaultdict
from itertools import pairwise

from tabulate import tabulate
from vela_programs import SETTINGS, compiled, programs_in, settings_for

from etsuite.flows.arm.emulator.memory import SCRATCH, WEIGHTS
from etsuite.flows.arm.emulator.npu import decode, fast_scratch_used
from etsuite.flows.arm.emulator.operations import Kernel

TRIED = [setting for setting in SETTINGS if setting.arena_kb in (32, 384, 2048) and setting[:2] != ("u85", 256)]


def weighted(kernels):
    return [kernel for kernel in kernels if kernel.weights]


def layer_of(kernel):
    """Return what the stripes of one layer have in common."""
    weights = kernel.weights and (kernel.weights.streams[0].region, kernel.weights.streams[0].low)
    return kernel.kind, weights, kernel.window.size, kernel.shape[1:]


def has_stripes(blob, kernels):
    """Layers take turns: one comes again and again, each time after another."""
    layers = [layer_of(kernel) for kernel in kernels if kernel.window]
    turns = [second for first, second in pairwise(layers) if first != second]
    return any(times > 2 for times in Counter(turns).values())


def has_rolling_buffer(blob, kernels):
    """An input wraps around: its second tile lies before its first."""
    tiles = (feature_map.tiles for kernel in kernels for feature_map in kernel.inputs)
    return any(
        later.address < first.address and later.rows and later.columns for first, *rest in tiles for later in rest
    )


def has_depth_slices(blob, kernels):
    """One input goes through other weights, into the next channels of the same output."""
    return any(
        first.inputs == second.inputs
        and layer_of(first) != layer_of(second)
        and first.output.views[0].strides == second.output.views[0].strides
        and first.output.views[0].low < second.output.views[0].low < first.output.views[0].high
        for first, second in pairwise(weighted(kernels))
    )


def has_buffered_weights(blob, kernels):
    return any(kernel.weights.streams[0].region != WEIGHTS for kernel in weighted(kernels))


def has_large_kernel(blob, kernels):
    """The NPU takes at most 8 x 8 taps at a time."""
    return any(kernel.window and max(kernel.window.size) > 8 for kernel in kernels)


def has_partial_sums(blob, kernels):
    """A stride or a kernel is split into several operations that add up."""
    return any(kernel.start for kernel in kernels)


def has_repeated_layer(blob, kernels):
    """A batch or a stride is split into operations with the same weights, on other inputs."""
    return any(layer_of(a) == layer_of(b) and a.inputs != b.inputs for a, b in pairwise(weighted(kernels)))


def has_fused_rescale(blob, kernels):
    return any(len(kernel.operands) > 1 and any(each.scale for each in kernel.operands) for kernel in kernels)


def has_reshape(blob, kernels):
    """An operation reads all that the one before it wrote, in another shape."""
    return any(
        (read.views[0].low, read.views[0].high) == (first.output.views[0].low, first.output.views[0].high)
        and read.shape != first.output.shape
        for first, second in pairwise(kernels)
        for read in second.inputs
    )


def has_transpose(blob, kernels):
    """The NPU swaps the axes itself, or the output's strides do."""
    views = [kernel.output.views[0] for kernel in kernels]
    swapped = any(min(view.shape[:2]) > 1 and view.strides[0] < view.strides[1] for view in views)
    return swapped or any(kernel.axes != (0, 1, 2) for kernel in kernels)


def has_several_outputs(blob, kernels):
    return len(blob.outputs) > 1


def has_spilling(blob, kernels):
    """A value between two layers is too large for the fast memory, and lies in the slow one."""
    read = {feature_map for kernel in kernels for feature_map in kernel.inputs}
    between = [kernel.output.views[0] for kernel in kernels if kernel.output in read]
    fast = fast_scratch_used(decode(blob))
    return fast > 0 and any(view.region == SCRATCH and view.high - view.low > fast for view in between)


SHOWN = {name.removeprefix("has_"): test for name, test in globals().copy().items() if name.startswith("has_")}


def main(folder):
    cases = defaultdict(set)
    for program in programs_in(folder).values():
        for setting in (setting for setting in settings_for(program) if setting in TRIED):
            blob = compiled(program, setting)
            kernels = [step for step in decode(blob).operations if isinstance(step, Kernel)] if blob else []
            for name, shows in SHOWN.items():
                if kernels and shows(blob, kernels):
                    cases[name, setting].add(program.case)
    rows = [[name.replace("_", " "), *(len(cases[name, setting]) for setting in TRIED)] for name in SHOWN]
    print(tabulate(rows, ["", *(str(setting).replace(" ", "\n", 2) for setting in TRIED)]))
    for name in SHOWN:
        print(f"\n{name}:", *sorted(set().union(*(cases[name, setting] for setting in TRIED))))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
