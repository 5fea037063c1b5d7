"""For runners that have no runtime: evaluates the lowered graph in eager, handing each delegate to a function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import fx

from etsuite.pipeline.trial import Trial


def run_in_eager(
    trial: Trial, samples: Sequence[Sequence[Any]], call_delegate: Callable[[Any, Sequence[Any]], Sequence[Any]]
) -> list[list[Any]]:
    """`call_delegate` takes a LoweredBackendModule and its inputs. The result lists what eager did instead."""

    class WithDelegates(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is executorch_call_delegate:
                return call_delegate(args[0], args[1:])
            if target is torch.ops.higher_order.cond:
                return (args[1] if args[0] else args[2])(*args[3])
            return target(*args, **kwargs)

        def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
            value = super().get_attr(target, args, kwargs)
            return WithDelegates(value).run if isinstance(value, fx.GraphModule) else value

    trial.result.eager_ops = [name for name in trial.result.cpu_ops if name.startswith(("aten.", "dim_order_ops."))]
    return [trial.lowered.in_runtime_order(outputs.values) for outputs in trial.lowered.run(samples, WithDelegates)]
