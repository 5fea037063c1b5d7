"""Plants one-line slips in a copy of ExecuTorch, and counts those for which `explain` names the edited file.

    python benchmarks/culprits.py [TEXT...]     only the slips whose file has one of these texts in its name

Each slip starts its backend afresh. It exits 1 if under 85% are named, or if a confirmed culprit is wrong.
"""

import contextlib
import sys
from typing import NamedTuple

from slips import copy_of_executorch, replaced

from etsuite.cases.catalogue import built_in_cases
from etsuite.explain.culprit.find import find_culprit
from etsuite.explain.explanation import heading, place, render
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import Job
from etsuite.reports.results.record import FAILING
from etsuite.workers.pool import Pool, Settings


class Slip(NamedTuple):
    flow: str
    case: str  # it passes without the slip
    file: str  # under executorch/backends
    right: str
    wrong: str


XNN, XNN8, TOSA, TOSA8, U55 = "xnnpack", "xnnpack_static_int8", "arm_tosa_fp", "arm_tosa_int", "arm_ethos_u55"
# fmt: off
SLIPS = [
    Slip(XNN, "conv2d_then[batch_norm]", "xnnpack/_passes/fuse_batch_norm.py",
         "eps = bn.args[-1]", "eps = bn.args[-2]"),
    Slip(XNN, "conv2d_then[hardtanh]", "xnnpack/_passes/fuse_activation_pass.py",
         "output_max = activation_node.args[2]", 'output_max = "+inf"'),
    Slip(XNN8, "cat[count=6]", "xnnpack/_passes/decompose_cat.py",
         "(nodes_to_concat[:5],)", "(nodes_to_concat[4::-1],)"),
    Slip(XNN8, "conv1d[padding=2]", "xnnpack/_passes/conv1d_unsqueeze_pass.py",
         "node.args[4] + [0]", "[0] + node.args[4]"),
    Slip(XNN, "conv2d_then[flatten]", "xnnpack/_passes/channels_last_tagged_reshape_pass.py",
         "if node.target == exir_ops.edge.aten.view_copy.default:",
         "if node.target == exir_ops.edge.aten.view.default:"),
    Slip(XNN, "sub[2x3x4x5]", "xnnpack/operators/op_sub.py",
         "input1_id=input1_id, input2_id=input2_id", "input1_id=input2_id, input2_id=input1_id"),
    Slip(XNN, "linear_then[relu]", "xnnpack/operators/op_linear.py",
         "output_min_max=output_min_max", "output_min_max=None"),
    Slip(XNN8, "conv2d[padding=1x2]", "xnnpack/operators/op_conv2d.py",
         'kwargs["padding_top"] = padding[0]', 'kwargs["padding_top"] = padding[1]'),
    Slip(XNN8, "conv2d_then[slice]", "xnnpack/operators/op_slice_copy.py",
         "offsets[dim_of_slice] = slice_begin_index", "offsets[dim_of_slice] = 0"),
    Slip(XNN, "leaky_relu[negative_slope=0.3]", "xnnpack/operators/op_leaky_relu.py",
         "negative_slope=negative_slope,", "negative_slope=node.args[2],"),
    Slip(TOSA, "softmax[2x3x4x5]", "arm/_passes/decompose_softmax_pass.py",
         "(op3, dim, True)", "(op3, [0], True)"),
    Slip(TOSA8, "sigmoid[2x3x4x5]", "arm/_passes/insert_table_ops.py",
         "aten.sigmoid.default: torch.sigmoid", "aten.sigmoid.default: torch.tanh"),
    Slip(TOSA8, "mul[2x3x4x5]", "arm/_passes/insert_rescales_pass.py",
         "output_scale = math.prod(", "output_scale = max("),
    Slip(TOSA, "maximum[2x3x4x5]", "arm/_passes/aten_to_tosa_tensor_operators.py",
         "tosa.MAXIMUM", "tosa.MINIMUM"),
    Slip(TOSA8, "mean[dim=-1]", "arm/_passes/decompose_meandim_pass.py",
         "call_scalar(1 / N,", "call_scalar(1 / (N - 1),"),
    Slip(TOSA, "select[index=-1]", "arm/_passes/decompose_select.py",
         "size_at_dim - abs(index)", "size_at_dim + abs(index)"),
    Slip(TOSA, "conv2d_then[hardtanh]", "arm/operators/op_tosa_clamp.py",
         "min_val = cast(int | float, node.args[1])", "min_val = cast(int | float, -node.args[2])"),
    Slip(TOSA8, "bmm[inputs]", "arm/operators/op_tosa_matmul.py",
         "input1_zp = input_qparams[1]", "input1_zp = input_qparams[0]"),
    Slip(TOSA, "max_pool2d[stride=1]", "arm/operators/op_tosa_max_pool2d.py",
         "stride=stride.special", "stride=kernel.special"),
    Slip(U55, "conv2d_then[relu]", "arm/operators/op_tosa_rescale.py",
         "output_zp=[output_zp],", "output_zp=[0],"),
]
# fmt: on


@contextlib.contextmanager
def planted(copy, slip):
    """Workers that start meanwhile import the copy, with the slip in it."""
    path = copy / "executorch/backends" / slip.file
    text = path.read_text(encoding="utf-8")
    if text.count(slip.right) != 1:
        sys.exit(f"{slip.file} has {text.count(slip.right)} of {slip.right!r}. The slips are for executorch 1.6.0.")
    sys.path.insert(0, str(copy))
    try:
        with replaced(path, text.replace(slip.right, slip.wrong)):
            yield
    finally:
        sys.path.remove(str(copy))


def main(wanted):
    registry, cases = Registry(), {case.id: case for case in built_in_cases()}
    slips = [slip for slip in SLIPS if not wanted or any(text in slip.file for text in wanted)]
    jobs = [Job(cases[slip.case], registry.select([slip.flow])[0]) for slip in slips]
    with contextlib.closing(Pool([], Settings())) as pool:
        for job in jobs:
            if (verdict := pool.run_once(job).verdict) != "pass":
                sys.exit(f"{job.case.id} on {job.flow.name} is {verdict} without any slip.")

    named = confirmed = wrongly_confirmed = 0
    with copy_of_executorch() as copy:
        for slip, job in zip(slips, jobs, strict=True):
            with planted(copy, slip), contextlib.closing(Pool([job.flow], Settings())) as pool:
                result = pool.run_once(job)
                explanation = find_culprit(pool, job, result)
            culprit = explanation.culprit
            hit = bool(culprit and culprit.file == f"executorch/backends/{slip.file}")
            is_confirmed = bool(culprit and culprit.confirmed)
            named += hit
            confirmed += is_confirmed
            wrongly_confirmed += is_confirmed and not hit
            outcome = "named" if hit else "MISSED" if result.verdict in FAILING else "NO FAILURE"
            print(f"{outcome:10} {slip.file} on {slip.flow}: {result.verdict} at {result.stage}", flush=True)
            if hit:
                print(f"{'':10} {'confirmed' if is_confirmed else 'suspected'}: {place(culprit)}", flush=True)
            else:
                print(heading(result), render(result, explanation), sep="\n", flush=True)
    print(f"\n{named} of {len(slips)} named. {confirmed} confirmed, {wrongly_confirmed} of them wrongly.")
    return int(named < 0.85 * len(slips) or wrongly_confirmed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
