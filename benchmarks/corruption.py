"""How many passing cases fail once their outputs are corrupted, under our oracle and under the peer's tolerance.

python benchmarks/corruption.py [smoke|full]
"""

import contextlib
import copy
import sys
from collections import Counter

import torch

from etsuite import Stop, Trial
from etsuite.cases.catalogue import built_in_cases
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import DEFAULT_STAGES, Job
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
    from etsuite.pipeline.stages import compare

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
        caught = True
        with contextlib.suppress(Stop):
            compare(_with(trial, outputs))
            caught = False
        pairs = [pair for rows in zip(outputs, expected, strict=True) for pair in zip(*rows, strict=True)]
        tolerated = all(torch.allclose(a, b, atol=0.1, rtol=0.04, equal_nan=True) for a, b in pairs if is_float32(a))
        trial.result.metrics |= {f"ours {name}": caught, f"peer {name}": not tolerated}


def _with(trial: Trial, outputs: list) -> Trial:
    other = copy.copy(trial)
    other.outputs, other.result = outputs, copy.deepcopy(trial.result)
    return other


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
    main(*sys.argv[1:])
