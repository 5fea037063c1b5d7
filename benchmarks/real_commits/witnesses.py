"""Show that each fix matters: a small model is right on the installed ExecuTorch, and breaks with the fix undone.

python benchmarks/real_commits/witnesses.py CHECKOUT [HASH...]      CHECKOUT is a clone of ExecuTorch

The function `fix_HASH` returns the model and its inputs. This file gives the held-back fixes away.
"""

import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

sys.path.append(str(Path(__file__).parents[1]))
import undo
from slips import copy_of_executorch

FLOAT_DB = 60  # the lowest signal-to-noise ratio against the float model that counts as right
INT8_DB = 20


class Model(nn.Module):
    """A function as a module. It is called with the `parts`, which are layers or tensors, and then the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.names = [f"part{index}" for index in range(len(parts))]
        for name, part in zip(self.names, parts, strict=True):
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(*(getattr(self, name) for name in self.names), *inputs)


def fix_063f9c9fa8():
    return Model(lambda x: x.permute(1, 0)), (torch.arange(6, dtype=torch.int32).reshape(2, 3),)


def fix_0d78c2307f():
    model = Model(
        lambda weight, bias, x: torch.layer_norm(x, [8], weight, bias, 1e-5, False), torch.rand(8), torch.rand(8)
    )
    return model, (torch.randn(3, 8),)


def fix_0e0db95d7f():
    return nn.ConvTranspose2d(2, 3, 2, dilation=2), (torch.randn(1, 2, 4, 4),)


def fix_2f11c0cf7d():
    model = Model(lambda offset, x: x + offset, nn.Buffer(torch.randn(4, requires_grad=True)))
    return model, (torch.randn(3, 4),)


def fix_33386915d7():
    return nn.BatchNorm2d(2).half(), (torch.randn(1, 2, 3, 3).half(),)


def fix_41a38d8a8e():
    return Model(lambda linear, x: linear(linear(x)), nn.Linear(4, 4)), (torch.randn(3, 4),)


def fix_554aecfbd2():
    return Model(lambda x: x**2.0), (torch.randn(3, 4),)


def fix_5563ee99ee():
    return Model(torch.acos), (torch.linspace(-1, 1, 9),)


def fix_62d6dc1fb2():
    model = Model(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, None, 0.0, True))
    return model, (torch.randn(1, 2, 3, 4),)


def fix_62d8f21353():
    return Model(lambda x, y: x.any(2).any() | y), (torch.ones(2, 3, 4).bool(), torch.zeros(3).bool())


def fix_69c3728024():
    return nn.ConvTranspose2d(2, 3, 3, stride=2), (torch.randn(1, 2, 6, 6),)


def fix_761c64cfbb():
    return nn.SiLU(), (torch.linspace(-30, 0, 200),)


def fix_78b9c8c3fc():
    model = Model(lambda x, i, j, values: x.index_put((i, j), values))
    return model, (torch.randn(3, 4), torch.tensor([1]).int(), torch.tensor([0, 2]).int(), torch.randn(2))


def fix_0dc2bd3c24():
    model = Model(lambda up, x: up(x), nn.Upsample(scale_factor=2, mode="bilinear"))
    model.dynamic_shapes = (({2: torch.export.Dim("height", min=2, max=8)},),)
    return model, (torch.randn(1, 2, 8, 4),)


def fix_10d3009521():
    return nn.Conv1d(2, 3, 4, padding="same"), (torch.randn(1, 2, 9),)


def fix_146fbbde5f():
    return Model(lambda x: x + x), (torch.arange(6),)


def fix_2eb7a5f643():
    return Model(lambda x: x + x), (torch.arange(6, dtype=torch.int8),)


def fix_30732fe8cc():
    return nn.BatchNorm3d(2), (torch.randn(1, 2, 3, 3, 3),)


def fix_3124a6bbe5():
    return Model(lambda x: x.permute(0, -1, -2)), (torch.randn(2, 3, 4),)


def fix_466d98f229():
    return nn.Upsample(scale_factor=2, mode="bilinear"), (torch.randn(1, 2, 3, 4),)


def fix_5f789c004b():
    model = Model(lambda conv, x: (conv(x), conv(x).to(memory_format=torch.channels_last)), nn.Conv2d(2, 3, 1))
    return model, (torch.randn(1, 2, 4, 5),)


def fix_60750542a7():
    return Model(lambda weight, x: torch.conv1d(x, weight), torch.randn(3, 2, 2)), (torch.randn(1, 2, 6),)


def fix_6adff9c132():
    return Model(lambda x: torch.ops.aten.slice.Tensor(x, 1, None, 2)), (torch.randn(2, 4),)


def fix_75f968d053():
    return Model(lambda x: x + x), (torch.randn(2, 4, 3).transpose(1, 2),)


def fix_7a2d885c90():
    return nn.Conv3d(2, 3, 2), (torch.randn(1, 2, 4, 4, 4),)


def fix_7d35c683e8():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ZeroPad2d((1, 2, 3, 4)), nn.Conv2d(2, 2, 1))
    return model, (torch.randn(1, 2, 4, 4),)


def fix_07c8f0f283():
    return Model(lambda offset, x: x + offset.float(), nn.Buffer(torch.arange(4))), (torch.randn(3, 4),)


def fix_08dfe525f1():
    return nn.AvgPool2d(3, 2, 1, count_include_pad=False), (torch.randn(1, 2, 6, 6),)


def fix_1315388c00():
    return Model(lambda x: x.int()), (torch.linspace(-3, 3, 11),)


def fix_14482e59bd():
    return Model(lambda weight, x: x @ weight, nn.Parameter(torch.randn(4, 5))), (torch.randn(3, 4),)


def fix_16a80dec45():
    return Model(lambda x: x + x), (torch.randn(3, 4).bfloat16(),)


def fix_1d35df291a():
    return Model(lambda scale, x: x * scale, nn.Buffer(torch.tensor(3.0), persistent=False)), (torch.randn(3, 4),)


def fix_24bd94e191():
    return nn.Conv2d(2, 3, 3, stride=2, padding=1), (torch.randn(1, 2, 6, 6),)


def fix_0b82089f87():
    return Model(lambda x, y: torch.cat([x, y], -1)), (torch.randn(2, 3), torch.randn(2, 4))


def fix_19392e656a():
    return nn.Conv1d(2, 3, 3), (torch.randn(1, 2, 9),)


def fix_42268fe406():
    return nn.Conv2d(2, 3, 1), (torch.randn(1, 2, 4, 4),)


def fix_4ecfc621a7():
    def there_and_back(weight, x):
        return torch.conv_transpose2d(torch.conv2d(x, weight).erf(), weight)

    return Model(there_and_back, nn.Parameter(torch.randn(3, 2, 2, 2))), (torch.randn(1, 2, 4, 4),)


def fix_554db00cdf():
    return nn.Conv2d(2, 3, 1), (torch.randn(1, 2, 4, 5).to(memory_format=torch.channels_last),)


def fix_6c56122012():
    return Model(lambda x: x.mean((-1, -2), keepdim=True)), (torch.randn(2, 3, 4, 4),)


def fix_7b375fe7f3():
    model = Model(lambda conv, x: conv(x), nn.Conv1d(2, 3, 3))
    model.dynamic_shapes = (({2: torch.export.Dim("length", min=5, max=12)},),)
    model.example_inputs = (torch.randn(1, 2, 12),)
    return model, (torch.randn(1, 2, 7),)


def fix_2553b85d8e():
    return nn.Softmax(-1), (torch.randn(3, 4),)


def fix_275adeee8e():
    return Model(lambda scale, x: x * scale, nn.Parameter(torch.tensor(3.0))), (torch.randn(3, 4),)


def fix_28c95480ef():
    return Model(lambda rows, x: x[rows], nn.Buffer(torch.tensor([2, 0]))), (torch.randn(3, 4),)


def fix_29797d41e1():
    return Model(lambda offset, x: x + offset, torch.randn(3, 4)), (torch.randn(3, 4),)


def fix_36a1952c50():
    return Model(lambda x: x % 1), (torch.arange(-40, 40) + 0.8,)


def fix_4014597d79():
    model = Model(lambda x, mask: x.masked_fill(mask, torch.finfo(torch.float32).min).softmax(1))
    return model, (10 * torch.eye(4), torch.ones(4, 4).triu(1).bool())


def fix_42932cef0d():
    return Model(lambda x: x * x), (torch.randn(3, 4),)


def fix_44d24fa8b4():
    return Model(lambda x: x.mean((3, 4))), (torch.randn(2, 3, 2, 4, 4),)


def fix_4732749679():
    return nn.Conv2d(2, 3, 3, stride=2), (torch.randn(1, 2, 6, 6),)


def fix_495eec768a():
    return Model(torch.maximum), (-200 * torch.rand(3, 4), torch.rand(3, 4))


def fix_4f47cc9ce7():
    return Model(lambda x: x.repeat(2, 1, 2, 1)), (torch.randn(2, 3, 4),)


def fix_51befeecf7():
    model = Model(lambda x, mask: x.masked_fill(mask, -torch.inf).softmax(1))
    return model, (torch.ones(4, 4), torch.ones(4, 4).triu(1).bool())


def backend_of(flow):
    """Import a flow's backend, and return its partitioner and its quantizer, which is None for a float flow."""
    if flow.startswith("xnnpack"):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as quantizers

        partitioner = XnnpackPartitioner()
        quantizer = quantizers.XNNPACKQuantizer() if flow == "xnnpack_static_int8" else None
    else:
        from executorch.backends.arm import quantizer as quantizers
        from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
        from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

        spec = TosaCompileSpec("TOSA-1.0+INT" if flow == "arm_tosa_int" else "TOSA-1.0+FP")
        partitioner = TOSAPartitioner(spec)
        quantizer = quantizers.TOSAQuantizer(spec) if flow == "arm_tosa_int" else None
    if quantizer:
        quantizer.set_global(quantizers.get_symmetric_quantization_config(is_per_channel=True))
    return partitioner, quantizer


def lower(flow, module, inputs):
    """Export a model, quantize it if the flow does so, and lower it."""
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    partitioner, quantizer = backend_of(flow)
    shapes = getattr(module, "dynamic_shapes", None)
    inputs = getattr(module, "example_inputs", inputs)  # A dynamic model may be exported at another size than it runs.
    exported = torch.export.export(module, inputs, dynamic_shapes=shapes)
    if quantizer:
        prepared = prepare_pt2e(exported.module(check_guards=False), quantizer)
        prepared(*inputs)
        exported = torch.export.export(convert_pt2e(prepared), inputs)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner])


def run_xnnpack(edge, inputs):
    """Run a lowered model in ExecuTorch's runtime."""
    from executorch.runtime import Runtime

    importlib.import_module("executorch.kernels.quantized")  # It must come after the runtime.
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    return [output.clone() for output in program.load_method("forward").execute(inputs)]


def run_tosa(edge, inputs):
    """Run a lowered model's delegates on the TOSA reference model, and the rest in eager."""
    import tosa_reference_model

    def run_delegate(delegate, *tensors):
        arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
        outputs, status = tosa_reference_model.run(delegate.processed_bytes, arrays)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"the TOSA reference model rejects the graph: {status.name}")
        return [torch.from_numpy(output) for output in outputs]

    os.environ["PATH"] = os.devnull  # Otherwise the reference model starts gdb for each complaint.
    module = edge.exported_program().module(check_guards=False)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.executorch_call_delegate):
        node.target = run_delegate
    return tree_leaves(torch.fx.Interpreter(module).run(*inputs))


def check(flow, witness):
    """Return "right", or what goes wrong with a witness."""
    torch.manual_seed(0)
    module, inputs = witness()
    expected = tree_leaves(module.eval()(*inputs))
    run = run_xnnpack if flow.startswith("xnnpack") else run_tosa
    try:
        outputs = run(lower(flow, module, inputs), inputs)
    except Exception as error:
        return f"raises {type(error).__name__}: {' '.join(str(error).split())[:120]}"
    for output, reference in zip(outputs, expected, strict=True):
        if output.shape != reference.shape:
            return f"wrong shape: {list(output.shape)}"
        noise = (output.double() - reference.double()).norm()
        decibels = 20 * torch.log10(reference.double().norm() / noise)
        if noise != 0 and not decibels >= (INT8_DB if "int" in flow else FLOAT_DB):
            return f"wrong numbers: {decibels:.0f} dB"
    return "right"


def in_child(function, *arguments):
    """Call a function in a fork, which imports the backend afresh and may crash."""

    def call():
        importlib.invalidate_caches()
        results.put(function(*arguments))

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=call)
    child.start()
    child.join()
    return f"crashes with exit code {child.exitcode}" if results.empty() else results.get()


def check_clean(fixes):
    """Check the witnesses with nothing undone. They share one import of each backend."""
    for fix in fixes:
        backend_of(fix.flow)
    return [in_child(check, fix.flow, globals()[f"fix_{fix.hash}"]) for fix in fixes]


def main(checkout, *hashes):
    """Print each witness's result with and without its fix. Return 1 if any of them proves nothing."""
    torch.set_num_threads(1)
    fixes = [fix for fix in undo.load("tuning") + undo.load("held_back") if not hashes or fix.hash in hashes]
    if unknown := set(hashes) - {fix.hash for fix in fixes}:
        sys.exit(f"no such fix: {', '.join(sorted(unknown))}")
    proven = 0
    with copy_of_executorch() as copy:
        sys.path.insert(0, str(copy))
        importlib.import_module("executorch.exir")
        importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
        for fix, clean in zip(fixes, in_child(check_clean, fixes), strict=True):
            with undo.undone(fix, checkout, copy):
                broken = in_child(check, fix.flow, globals()[f"fix_{fix.hash}"])
            print(f"{fix.hash} {fix.flow:19} clean: {clean}; undone: {broken}", flush=True)
            proven += clean == "right" and broken != "right"
    print(f"{proven} of {len(fixes)} fixes are proven")
    return int(proven != len(fixes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
