"""Plants an error in one random layer at a time, in a copy of the backend, and counts those that fail at that layer.

    python benchmarks/deep_errors.py FLOW [--plants N] [--seed S] [MODEL...]

An error is a gain of 2%, from weight scales that are too large, or a dropped bias. The backend knows the layer by the
bytes of its weight. It exits 1 if under 90% of either kind fail with the right layer named, or a clean model fails.
"""

import argparse
import dataclasses
import hashlib
import os
import random
import sys
from collections import Counter
from functools import partial

from slips import copy_of_executorch, replaced

# The file and the class of each backend. The copy's `preprocess` gets the error before it does anything else.
BACKENDS = {
    "xnnpack": ("xnnpack/xnnpack_preprocess.py", "XnnpackBackend"),
    "arm": ("arm/tosa/backend.py", "TOSABackend"),
}
WRAPPER = """

def _planting(program, specs, preprocess={0}.preprocess):
    import __main__

    __main__.plant(program)
    return preprocess(program, specs)


{0}.preprocess = staticmethod(_planting)
"""
PLANTED = {}  # in a child: the kind of error, the digest of the layer's weight, and the layer's module


def weighted_layers(program):
    """Yield the digest of each quantized weight, with its dequantize node and the operator that reads it."""
    for node in program.graph.nodes:
        if "dequantize" in str(node.target) and node.users:
            weight = stored(program, node.args[0])
            if weight is not None and weight.dim() > 1:
                user = next(iter(node.users))
                while "permute" in str(user.target):
                    user = next(iter(user.users))
                if any(name in str(user.target) for name in ("conv", "linear", "addmm")):
                    yield hashlib.sha256(weight.contiguous().numpy().tobytes()).hexdigest(), node, user


def stored(program, node, new=None):
    """Return the tensor of a placeholder, or None. With `new`, the program gets that in its place."""
    import torch

    for spec in program.graph_signature.input_specs:
        if spec.arg.name == getattr(node, "name", None) and spec.target:
            held = program.state_dict if spec.target in program.state_dict else program.constants
            old = held[spec.target].detach()
            if new is not None:
                is_parameter = isinstance(held[spec.target], torch.nn.Parameter)
                held[spec.target] = torch.nn.Parameter(new, requires_grad=False) if is_parameter else new
            return old
    return None


def bias_of(layer):
    bias = layer.args[0] if "addmm" in str(layer.target) else (*layer.args, None)[2]
    return bias.args[0] if bias is not None and "dequantize" in str(bias.target) else bias


def plant(program):
    for digest, dequantize, layer in weighted_layers(program):
        if digest != PLANTED.get("digest"):
            continue
        scale = dequantize.args[1]
        if PLANTED["kind"] == "bias":
            stored(program, bias_of(layer), stored(program, bias_of(layer)) * 0)
        elif isinstance(scale, float):
            dequantize.update_arg(1, scale * 1.02)
        else:
            stored(program, scale, stored(program, scale) * 1.02)


def small(build):
    """Return a pretrained model with few and small inputs, since the TOSA reference model is slow."""
    import torch

    subject = build()
    if hasattr(subject.module, "encoder"):
        del subject.module.encoder.encoder.layer[2:]  # of MiniLM's six blocks, which together lose the signal

    def shrunk(samples):
        return [tuple(torch.nn.functional.avg_pool2d(x, 2) if x.dim() == 4 else x for x in row) for row in samples]

    return dataclasses.replace(subject, samples=shrunk(subject.samples[:1]), calibration=shrunk(subject.calibration))


def fork_for_each_error(count, seed, outcomes, trial):
    """A stage. Each child goes on with one error, and the parent with none. That quantizes the model only once."""
    from etsuite.evaluator.nodes import module_of
    from etsuite.pipeline.stages.preparing import export_model

    program = export_model(trial, trial.flow.strict, trial.quantized_methods).program
    layers = {"gain": [], "bias": []}
    for digest, _, layer in weighted_layers(program):
        layers["gain"].append((digest, module_of(layer)))
        bias = stored(program, bias_of(layer))
        if bias is not None and bias.any():
            layers["bias"].append((digest, module_of(layer)))
    chooser = random.Random(f"{seed}:{trial.case.id}:{trial.flow.name}")
    for kind, choices in layers.items():
        for digest, module in chooser.sample(choices, min(count, len(choices))):
            if not os.fork():
                PLANTED.update(kind=kind, digest=digest, module=module)
                return
            outcomes[kind, os.waitstatus_to_exitcode(os.wait()[1]) == 0] += 1


def main(options):
    from etsuite.cli.subjects import find_case
    from etsuite.flow.registry import Registry
    from etsuite.workers import loading

    [flow] = Registry().select([options.flow])
    os.environ["PATH"] = loading.search_path()
    loading.load(stock=False, quantized=True)
    loading.limit_runtime_to_one_thread()
    from etsuite.pipeline.execute import execute
    from etsuite.pipeline.job import DEFAULT_STAGES, Job

    outcomes, false_alarms = Counter(), 0
    for name in options.models:
        case = find_case(f"{name}[static]")
        if "pretrained" in case.tags:
            case = dataclasses.replace(case, build=partial(small, case.build))
        forking = ("fork", partial(fork_for_each_error, options.plants, options.seed, outcomes))
        result = execute(Job(case, flow, options.seed, (*DEFAULT_STAGES[:3], forking, *DEFAULT_STAGES[3:])))
        what = f"{PLANTED['kind']} in {PLANTED['module']}" if PLANTED else f"no error, {result.stretches} layers"
        print(f"{name}, {what}: {result.verdict} {result.message} {' '.join(result.unchecked)}", flush=True)
        if PLANTED:
            named = result.layer.partition(" ")[0].partition(":")[0]
            os._exit(int(result.verdict not in ("mismatch", "imprecise") or named != PLANTED["module"]))
        false_alarms += result.verdict not in ("pass", "quant_loss")
    shares = []
    for kind in ("gain", "bias"):
        caught, total = outcomes[kind, True], outcomes[kind, True] + outcomes[kind, False]
        print(f"{kind}: {caught} of {total} fail at the right layer")
        shares.append(caught / max(total, 1))
    return int(min(shares) < 0.9 or false_alarms > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flow")
    usual = ["resnet18_pretrained", "minilm_pretrained", "squeezenet1_1", "transformer_encoder"]
    parser.add_argument("models", nargs="*", default=usual)
    parser.add_argument("--plants", type=int, default=5, help="of each kind, in each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    file, backend = BACKENDS[arguments.flow.partition("_")[0]]
    with copy_of_executorch() as copy:
        path = copy / "executorch/backends" / file
        with replaced(path, path.read_text() + WRAPPER.format(backend)):
            sys.path.insert(0, str(copy))
            sys.exit(main(arguments))
