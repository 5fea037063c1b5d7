"""An edge-dialect pass for backends that have arithmetic but no batch norm."""

from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.exir.tensor import dim_order_from_stride

_aten = ops.edge.aten


def _dim_order(tensor: torch.Tensor) -> list[int]:
    """As the runtime will see it, which is not always torch's answer when a size is 1."""
    return list(dim_order_from_stride(tensor.stride()))


class DecomposeBatchNorm(ExportPass):
    """Inference batch norm becomes `(x - mean) * (rsqrt(variance + eps) * weight) + bias`.

    Half precision is widened to float32 and back, as eager does: a small eps does not exist in float16. A
    channels_last input is made contiguous and back, since the portable kernels do not broadcast across layouts.
    """

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        if op != _aten._native_batch_norm_legit_no_training.default:
            return super().call_operator(op, args, kwargs, meta)
        x, weight, bias, mean, variance, _momentum, eps = args
        wide = torch.promote_types(x.data.dtype, torch.float32)

        def emit(target: Any, *operands: Any, **options: Any) -> Any:
            return ExportPass.call_operator(self, target, operands, options, meta)

        def cast(value: Any, dtype: torch.dtype, order: list[int] | None = None) -> Any:
            order = order or list(range(value.data.dim()))
            if (value.data.dtype, _dim_order(value.data)) == (dtype, order):
                return value
            return emit(ops.edge.dim_order_ops._to_dim_order_copy.default, value, dtype=dtype, dim_order=order)

        def per_channel(vector: Any) -> Any:
            return emit(_aten.view_copy.default, cast(vector, wide), [1, -1] + [1] * (x.data.dim() - 2))

        scale = emit(_aten.rsqrt.default, emit(_aten.add.Scalar, cast(variance, wide), eps))
        if weight is not None:
            scale = emit(_aten.mul.Tensor, scale, cast(weight, wide))
        # The mean is not folded into the bias: for inputs far from zero, that would cancel most digits.
        result = emit(_aten.mul.Tensor, emit(_aten.sub.Tensor, cast(x, wide), per_channel(mean)), per_channel(scale))
        if bias is not None:
            result = emit(_aten.add.Tensor, result, per_channel(bias))
        # The operator's other two results, the batch's statistics, are empty in inference.
        empty = emit(_aten.slice_copy.Tensor, mean, 0, 0, 0)
        return cast(result, x.data.dtype, _dim_order(x.data)), empty, empty

    def call_getitem(self, value: Any, key: int, meta: Any) -> Any:
        return value[key] if isinstance(value, tuple) else super().call_getitem(value, key, meta)

    def call(self, graph_module: torch.fx.GraphModule) -> Any:
        result = super().call(graph_module)
        for module in result.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                module.graph.eliminate_dead_code()
                module.recompile()
        return result
