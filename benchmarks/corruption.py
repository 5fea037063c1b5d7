"""How many passing cases fail once their outputs are corrupted, under our oracle and under the peer's tolerance.

python benchmarks/corruption.py [smoke|full]
python benchmarks/corruption.py chains [GRAPHS [FIRST]]     errors in the middle of generated int8 graphs
"""

import contextlib
import copy
import random
import sys
from collections import Counter
from functools import partial

import torch

from etsuite import Stop, Trial
from etsuite.cases.catalogue import built_in_cases
from etsuite.evaluator.core import Evaluator
from etsuite.evaluator.replay import Replay
from etsuite.flow.registry import Registry
from etsuite.graphs.generator import graph_case
from etsuite.graphs.ids import GraphId
from etsuite.oracle import qdq
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.reports.results.record import FAILING
from etsuite.workers.pool import Pool, Settings


def one_element(tensor: torch.Tensor, step: float | None) -> torch.Tensor:
    """One element moved by 3 steps, or in float by 1% of the mean size."""
    wrong = tensor.contiguous().clone()
    wrong.view(-1)[wrong.numel() // 2 :][:1] += 3 * step if step else 0.01 * wrong.nan_to_num(0, 0, 0).abs().mean()
    return wrong


FLOAT = {
    "scaled by 1.001": lambda tensor, _: tensor * 1.001,
    "scaled by 1.03": lambda tensor, _: tensor * 1.03,
    "one element off by 1%": one_element,
    "rounded to bfloat16": lambda tensor, _: tensor.bfloat16().float(),
    "zeros": lambda tensor, _: torch.zeros_like(tensor),
}
QUANTIZED = {
    "moved by 3 steps": lambda tensor, step: tensor + 3 * step,
    "one element off by 3 steps": one_element,
    "zeros": FLOAT["zeros"],
}


def is_float32(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel() > 0


def corrupt(trial: Trial) -> None:
    """A stage after the comparison. It judges each corruption with the pipeline's own compare stage."""
    steps = [params and params.scale for params in trial.result.output_quant] or [None] * len(trial.outputs[0])
    if trial.flow.quantize:
        kinds, expected = QUANTIZED, [run.values for run in trial.quantized_reference.runs]
        eligible = all(steps) and trial.result.quantized_ops == 1 and not trial.result.float_ops
    else:
        kinds, expected = FLOAT, trial.reference.native
        eligible = trial.reference.dtype == torch.float32
    if not eligible or not any(map(is_float32, trial.outputs[0])):
        return
    for name, change in kinds.items():
        outputs = [
            [change(v, s) if is_float32(v) else v for v, s in zip(row, steps, strict=True)] for row in trial.outputs
        ]
        caught = _fails(trial, outputs)
        pairs = [pair for rows in zip(outputs, expected, strict=True) for pair in zip(*rows, strict=True)]
        tolerated = all(torch.allclose(a, b, atol=0.1, rtol=0.04, equal_nan=True) for a, b in pairs if is_float32(a))
        trial.result.metrics |= {f"ours {name}": caught, f"peer {name}": not tolerated}


def _fails(trial: Trial, outputs: list) -> bool:
    from etsuite.pipeline.stages import compare

    other = copy.copy(trial)
    other.outputs, other.result = outputs, copy.deepcopy(trial.result)
    with contextlib.suppress(Stop):
        compare(other)
        return False
    return True


# From a value in steps of its scale to the integer that a faulty backend makes of it.
IN_MID_GRAPH = {
    "gain of 1.02 in mid-graph": lambda steps: (steps * 1.02).round(),
    "one step added in mid-graph": lambda steps: steps.round() + 1,
    "floor for round in mid-graph": lambda steps: (steps + 1e-3).floor(),
}
OF_A_CHAIN = [*IN_MID_GRAPH, "one output element off by 3 steps"]


def keep_graph(trial: Trial) -> None:
    trial.extras["graph"] = Replay(trial.program)


def corrupt_chain(trial: Trial) -> None:
    """The error is planted in the quantized graph, and what it does to the outputs is added to the backend's."""
    replay, right, draw = trial.extras["graph"], trial.quantized_reference.runs, random.Random(trial.case.id)
    quantized, lineages = qdq.quantized_nodes(replay.graph), qdq.lineages(replay.graph)
    middle = [
        node
        for node in replay.graph.nodes
        if qdq.is_quantize(node) and node.args[0] in quantized and lineages[node].bits
        and any(after.op != "output" for user in node.users for after in user.users)
    ]  # fmt: skip
    if middle:
        chosen = draw.choice(middle)

        def plant(change, node, inputs, result):
            if node is not chosen:
                return result
            return result.copy_((change(inputs[0] / node.args[1]) + node.args[2]).clamp(*node.args[3:5]))

        for name, change in IN_MID_GRAPH.items():
            wrong = replay.run(trial.reference.samples, Evaluator(adjust=partial(plant, change)))
            rows = [
                list(zip(a, b.values, c.values, strict=True))
                for a, b, c in zip(trial.outputs, wrong, right, strict=True)
            ]
            if any(not torch.equal(new, old) for row in rows for _, new, old in row):
                trial.result.metrics[name] = _fails(trial, [[got + new - old for got, new, old in row] for row in rows])
    reference = trial.quantized_reference
    if chains := [at for at, params in enumerate(reference.params) if params and reference.lineage[at].roundings > 2]:
        at, outputs = draw.choice(chains), [list(row) for row in trial.outputs]
        outputs[0][at] = one_element(outputs[0][at], reference.params[at].scale)
        trial.result.metrics[OF_A_CHAIN[-1]] = _fails(trial, outputs)


def chains(graphs: str = "100", first: str = "0") -> None:
    flows = Registry().select(["xnnpack_static_int8_per_channel,arm_tosa_int"])
    stages = (*DEFAULT_STAGES[:4], ("keep", keep_graph), *DEFAULT_STAGES[4:], ("corrupt", corrupt_chain))
    print("| flow | planted error | graphs | caught |\n|---|---|---|---|")
    with contextlib.closing(Pool(flows, Settings(rerun=False))) as pool:
        for flow in flows:
            cases = [graph_case(GraphId(int(first) + number)) for number in range(int(graphs))]
            results = [pool.run(Job(case, flow, stages=stages)) for case in cases]
            if broken := [result for result in results if result.stage == "corrupt" and result.fails_run]:
                sys.exit(f"{broken[0].case}: {broken[0].message}")
            for result in results:
                if result.stage == "compare" and result.verdict in FAILING:
                    print(f"fails as it is: {result.case}: {result.verdict}: {result.message}", file=sys.stderr)
            for name in OF_A_CHAIN:
                caught = [r.metrics[name] for r in results if r.verdict == "pass" and name in r.metrics]
                print(f"| `{flow.name}` | {name} | {len(caught)} | {sum(caught) / len(caught):.0%} |", flush=True)


def main(tier: str = "smoke") -> None:
    flows = Registry().select(["xnnpack,xnnpack_static_int8_per_channel,arm_tosa_int"])
    cases = [case for case in built_in_cases() if (case.smoke or tier == "full") and "model" not in case.tags]
    print("| flow | outputs | cases | etsuite fails | the peer's tolerance fails |\n|---|---|---|---|---|")
    with contextlib.closing(Pool(flows, Settings(rerun=False))) as pool:
        for flow in flows:
            results = [pool.run(Job(case, flow, stages=(*DEFAULT_STAGES, ("corrupt", corrupt)))) for case in cases]
            if broken := [result for result in results if result.stage == "corrupt" and result.fails_run]:
                sys.exit(f"{broken[0].case}: {broken[0].message}")
            counted = [result for result in results if result.verdict == "pass" and "ours zeros" in result.metrics]
            caught = sum((Counter(result.metrics) for result in counted), Counter())
            for name in QUANTIZED if flow.quantize else FLOAT:
                shares = " | ".join(f"{caught[f'{who} {name}'] / len(counted):.0%}" for who in ("ours", "peer"))
                print(f"| `{flow.name}` | {name} | {len(counted)} | {shares} |", flush=True)
                if missed := [result.case for result in counted if not result.metrics[f"ours {name}"]]:
                    print(f"missed: {' '.join(missed)}", file=sys.stderr)


if __name__ == "__main__":
    chains(*sys.argv[2:]) if sys.argv[1:2] == ["chains"] else main(*sys.argv[1:])
