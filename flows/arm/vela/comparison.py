"""Puts what an NPU operation's registers say beside what its TOSA operator asks for."""

from etsuite.explain.explanation import Setting
from etsuite.flows.arm.emulator.memory import WEIGHTS, FeatureMap, region_name
from etsuite.flows.arm.emulator.operations import Dma, Kernel
from etsuite.flows.arm.tosa_graph import Graph, Operator

_PLACE = ("REGION", "BASE0", "STRIDE_Y", "STRIDE_X")


def settings(graph: Graph, operator: Operator, operation: Kernel | Dma) -> list[Setting]:
    """Return the rows of the comparison. Vela may split or rewrite an operator, so a difference is only a lead."""
    if isinstance(operation, Dma):
        return [
            _setting(operation, "source", "", str(operation.source), "DMA0_SRC_REGION", "DMA0_SRC", "DMA0_LEN"),
            _setting(operation, "target", "", str(operation.target), "DMA0_DST_REGION", "DMA0_DST"),
        ]
    return [
        *_tensors(graph, operator, operation),
        *_window(graph, operator, operation),
        *_broadcast(graph, operator, operation),
        _setting(operation, "block dependency", "", str(operation.unfinished_blocks), "BLOCKDEP"),
    ]


def _setting(
    operation: Kernel | Dma, name: str, asked: str, got: str, *registers: str, differs: bool = False
) -> Setting:
    held = operation.command.registers
    return Setting(name, asked, got, differs, {register: held[register] for register in registers if register in held})


def _activations(graph: Graph, operator: Operator) -> list[str]:
    return [name for name in operator.inputs if name not in graph.producers or not graph.producers[name].is_constant]


def _tensors(graph: Graph, operator: Operator, kernel: Kernel) -> list[Setting]:
    asked = ", ".join(str(graph.tensors[name]) for name in _activations(graph, operator))
    places = [f"{prefix}_{part}" for prefix in ("IFM", "IFM2")[: len(kernel.operands)] for part in _PLACE]
    rows = []
    for at, operand in enumerate(kernel.operands):
        source = operand.source
        got = _describe(source) if isinstance(source, FeatureMap) else f"the constant {source}"
        rows.append(_setting(kernel, "input", "" if at else asked, got, *([] if at else places)))
    result = str(graph.tensors[operator.outputs[0]])
    return [*rows, _setting(kernel, "output", result, _describe(kernel.output), *(f"OFM_{part}" for part in _PLACE))]


def _describe(tensor: FeatureMap) -> str:
    dtype = f"{'u' * tensor.dtype.startswith('u')}int{tensor.bits}"
    place = f"at {tensor.tiles[0].address} of {region_name(tensor.region)}"
    return f"{dtype}{list(tensor.shape)} {place}, strides {tensor.row_stride} and {tensor.column_stride}"


def _window(graph: Graph, operator: Operator, kernel: Kernel) -> list[Setting]:
    window, attributes = kernel.window, dict(operator.attributes)
    if window is None or len(attributes.get("pad", ())) != 4 or len(attributes.get("stride", ())) != 2:
        return []
    if "kernel" not in attributes:  # a convolution has it as the shape of its weights
        shape = graph.tensors[operator.inputs[1]].shape
        attributes["kernel"] = list(shape[:2] if operator.kind == "DEPTHWISE_CONV2D" else shape[1:3])
    # An operation that computes a stripe of the result has the padding of that stripe.
    is_whole = kernel.shape[:2] == graph.tensors[operator.outputs[0]].shape[1:3]
    padding = [window.before[0], window.after[0], window.before[1], window.after[1]]
    rows = {
        "kernel": (list(window.taps), ["KERNEL_HEIGHT_M1", "KERNEL_WIDTH_M1"]),
        "stride": (list(window.stride), ["KERNEL_STRIDE"]),
        "dilation": (list(window.dilation), ["KERNEL_STRIDE"]),
        "pad": (padding, ["IFM_PAD_TOP", "IFM_PAD_BOTTOM", "IFM_PAD_LEFT", "IFM_PAD_RIGHT"]),
    }
    found = []
    for name, (got, registers) in rows.items():
        if name in attributes:
            differs = is_whole and got != attributes[name]
            found.append(_setting(kernel, name, str(attributes[name]), str(got), *registers, differs=differs))
    return found


def _broadcast(graph: Graph, operator: Operator, kernel: Kernel) -> list[Setting]:
    if kernel.window or kernel.sampling or len(kernel.operands) < 2:
        return []
    shapes = {graph.tensors[name].shape for name in operator.inputs} - {(), (1,)}  # those are zero points and scales
    has_one_shape = len(shapes) <= 1
    spread = [source for source in kernel.inputs if source.shape != kernel.shape and source.region != WEIGHTS]
    got = ", ".join(f"{list(source.shape)} over {list(kernel.shape)}" for source in spread) or "none"
    asked, differs = "none" if has_one_shape else "", has_one_shape and bool(spread)
    return [_setting(kernel, "broadcast", asked, got, "IFM_BROADCAST", "IFM2_BROADCAST", differs=differs)]
