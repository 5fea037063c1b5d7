"""What `etsuite reduce` writes into a script for the flows that have stages or a runner of their own.

`etsuite.reduce.stages` describes the functions that a recipe may define.
"""

from functools import partial
from typing import Any

from etsuite.flow.definition import TestFlow

# the function of arm/specs.py -> (compile spec's module, partitioner's module, class prefixes)
_ARM_KINDS = {
    "tosa": ("tosa.compile_spec", "tosa.partitioner", "Tosa", "TOSA"),
    "ethos_u": ("ethosu", "ethosu", "EthosU", "EthosU"),
    "vgf": ("vgf", "vgf", "Vgf", "Vgf"),
}
_ARM_PARTITIONER = """
from executorch.backends.arm.{spec_module} import {spec}CompileSpec
from executorch.backends.arm.{module} import {prefix}Partitioner

def make_partitioner():
    return {prefix}Partitioner({spec}CompileSpec({target!r}))
"""
_ARM_QUANTIZER = """
from executorch.backends.arm.quantizer import {prefix}Quantizer
from executorch.backends.arm.quantizer import get_symmetric_quantization_config

def make_quantizer():
    quantizer = {prefix}Quantizer({spec}CompileSpec({target!r}))
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel={per_channel}))
    return quantizer
"""
_TOOLS_ON_PATH = """
import os
import sysconfig

os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")  # for Arm's compilers
"""
_IN_EAGER = """
@torch.no_grad()
def run(edge, pte, samples):
    module = edge.exported_program().module(check_guards=False)
    for graph_module in module.modules():
        if isinstance(graph_module, torch.fx.GraphModule):
            for node in graph_module.graph.nodes:
                if node.target is torch.ops.higher_order.executorch_call_delegate:
                    node.target = run_delegate
            graph_module.recompile()
    return [torch.utils._pytree.tree_leaves(module(*sample)) for sample in samples]
"""
_REFERENCE_MODEL = """
import os
from unittest import mock
import tosa_reference_model

def run_delegate(delegate, *inputs):
    # The reference model takes and returns tensors as they lie in memory.
    tensors = [tensor.permute(tensor.dim_order()).contiguous() for tensor in map(torch.as_tensor, inputs)]
    arrays = [(tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy() for tensor in tensors]
    graph = {graph}
    with mock.patch.dict(os.environ, PATH=os.devnull):  # or it starts gdb for each complaint
        arrays, status = tosa_reference_model.run(graph, arrays, initialize_variable_tensor_from_numpy=True)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {{status.name}}")
    outputs = []
    for array, node in zip(arrays, delegate.original_module.graph.output_node().args[0]):
        like = node.meta["val"]
        if array.nbytes != like.numel() * like.element_size():
            got, declared = f"{{array.dtype}} {{list(array.shape)}}", f"{{like.dtype}} {{list(like.shape)}}"
            raise RuntimeError(f"the TOSA graph returns {{got}} for an output of {{declared}}")
        flat = torch.tensor(array.reshape(-1).view("uint8")).view(like.dtype)
        outputs.append(flat.as_strided(like.shape, torch.empty_permuted(like.shape, like.dim_order()).stride()))
    return outputs
"""
_VELA_INPUT = """
import tempfile
from pathlib import Path
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec

FOLDER = tempfile.TemporaryDirectory()

def lower(program):
    partitioner = make_partitioner()
    partition = partitioner.partition

    # Keeps the TOSA graph that Vela is given, in a folder for each partition.
    def partition_with_folders(program):
        result = partition(program)
        for tag, spec in result.partition_tags.items():
            options = [option for option in spec.compile_specs if option.key != "debug_artifact_path"]
            options.append(CompileSpec("debug_artifact_path", tempfile.mkdtemp(dir=FOLDER.name).encode()))
            result.partition_tags[tag] = spec._replace(compile_specs=options)
        return result

    partitioner.partition = partition_with_folders
    config = {config}
    return to_edge_transform_and_lower(program, {passes}partitioner=[partitioner], compile_config=config)

def tosa_graph(delegate):
    if delegate.backend_id != "EthosUBackend":
        return delegate.processed_bytes
    folder = next(option.value for option in delegate.compile_specs if option.key == "debug_artifact_path")
    return Path(folder.decode(), "out.tosa").read_bytes()
"""
_OPENVINO_INT8 = """
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

def quantize(module, calibrate):
    prepared = prepare_pt2e(module, make_quantizer())
    calibrate(prepared)
    return convert_pt2e(prepared, fold_quantize=False)
"""
_INT4_WEIGHTS = """
from etsuite.flows._int4 import quantize_linears

def quantize(module, calibrate):
    return quantize_linears(module, group_size=32)
"""
_CORTEX_M = """
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.exir import EdgeProgramManager, to_edge

def lower(program):
    config = cortex_m_edge_compile_config()
    program = CortexMPassManager(to_edge(program, compile_config=config).exported_program()).transform()
    return EdgeProgramManager(program, compile_config=config)

from etsuite.flows.cortex_m import use_portable_conversions

@torch.no_grad()
def run(edge, pte, samples):
    lowered = edge.exported_program()
    names = [getattr(node.target, "__name__", "") for node in lowered.graph.nodes]
    if any(name.startswith("cortex_m.") and "quantize_per_tensor" not in name for name in names):
        module = lowered.module(check_guards=False)
        return [torch.utils._pytree.tree_leaves(module(*sample)) for sample in samples]
    use_portable_conversions(lowered.graph_module)
    program = Runtime.get().load_program(serialize(edge))
    method = program.load_method("forward")
    return [method.execute(sample) for sample in samples]
"""


def arm(flow: TestFlow) -> str:
    from etsuite.flows.arm import lowering, runner

    kind, factories = _arm_factories(flow)
    parts = [_TOOLS_ON_PATH * (kind != "tosa"), factories]
    on_reference_model = type(flow.runner) is runner.ArmRunner
    through_vela = on_reference_model and kind in ("ethos_u", "")
    if flow.stages.get("lower") is lowering.lower:
        config = "make_compile_config()" if flow.compile_config else "EdgeCompileConfig(_check_ir_validity=False)"
        passes = "transform_passes=list(make_passes()), " * bool(flow.passes)
        parts.append(_VELA_INPUT.format(config=config, passes=passes) if through_vela else "lower = USUAL")
    else:
        through_vela = False
    if on_reference_model:
        parts.append(
            _REFERENCE_MODEL.format(graph="tosa_graph(delegate)" if through_vela else "delegate.processed_bytes")
        )
        parts.append(_IN_EAGER)
    return "\n".join(parts)


def openvino_int8(flow: TestFlow) -> str:
    return _OPENVINO_INT8


def int4_weights(flow: TestFlow) -> str:
    return _INT4_WEIGHTS


def cortex_m(flow: TestFlow) -> str:
    # Its own `quantize` stage only changes the inputs' memory format, and the script gets them as they were fed.
    return "quantize = USUAL\n" + _CORTEX_M


def _arm_factories(flow: TestFlow) -> tuple[str, str]:
    """The kind of compile spec, and short forms of the stock factories. Any others are copied from their source."""
    from etsuite.flows.arm import specs

    spec = _arguments(flow.partitioner, specs.partitioner)[:1]
    for kind, (spec_module, module, spec_prefix, prefix) in _ARM_KINDS.items():
        if spec and kind != "ethos_u" and len(target := _arguments(spec[0], getattr(specs, kind))) == 1:
            names = {"spec_module": spec_module, "module": module, "spec": spec_prefix, "prefix": prefix}
            text = _ARM_PARTITIONER.format(target=target[0], **names)
            options = _arguments(flow.quantizer, specs.quantizer)
            if options[:1] == spec and options[2:] == (False,):
                text += _ARM_QUANTIZER.format(target=target[0], per_channel=options[1], **names)
            return kind, text
    return "", ""


def _arguments(factory: Any, function: Any) -> tuple[Any, ...]:
    return factory.args if isinstance(factory, partial) and factory.func is function and not factory.keywords else ()
