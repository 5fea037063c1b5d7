"""Attention and recurrent layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import constant, dynamic, layer, mask, tensor
from etsuite.cases.values import between, exactly
from etsuite.operators._declare import NHWC, cases, forms

SDPA = "scaled_dot_product_attention"
_activations = between(-2, 2)


def _attend(query: tuple[Any, ...], key: tuple[Any, ...] = (), value: tuple[Any, ...] = (), **options: Any) -> Call:
    shapes = (query, key or query, value or key or query)
    return call(F.scaled_dot_product_attention, *(tensor(*shape, values=_activations) for shape in shapes), **options)


def _half_the_rows(kept: Any, masked: Any, dtype: torch.dtype) -> Any:
    return constant(1, 3, 197, 1, dtype=dtype, values=exactly([[masked if row % 2 else kept] for row in range(197)]))


_VIT = (1, 3, 197, 64)
vision_transformer = cases(
    op=SDPA,
    name="sdpa",
    form={
        "1x3x197x64-no_mask": _attend(_VIT),
        "1x3x197x64-causal": _attend(_VIT, is_causal=True),
        "1x3x197x64-bool_mask": _attend(_VIT, attn_mask=_half_the_rows(True, False, torch.bool)),
        "1x3x197x64-float_mask": _attend(_VIT, attn_mask=_half_the_rows(0, -math.inf, torch.float32)),
    },
)(lambda form: form)

_Q, _K = (2, 3, 4, 8), (2, 3, 6, 8)
_band = exactly([[abs(row - column) < 3 for column in range(6)] for row in range(4)])
_LENGTH = dynamic("length", 2, 9)
sdpa = forms(
    "sdpa",
    SDPA,
    vary=[*NHWC, ax.empty(0), ax.float16, ax.bfloat16, ax.float64, ax.dynamic_batch, ax.unbatched, ax.last_constant],
    small=_attend(_Q),
    scale=_attend(_Q, scale=0.7),
    negative_scale=_attend(_Q, scale=-0.3),
    longer_keys=_attend(_Q, _K),
    longer_keys_causal=_attend(_Q, _K, is_causal=True),
    causal_scale=_attend(_Q, is_causal=True, scale=0.7),
    other_value_size=_attend(_Q, _K, (2, 3, 6, 5)),
    one_query=_attend((1, 3, 1, 8), (1, 3, 6, 8)),
    broadcast_keys=_attend(_Q, (2, 1, 6, 8)),
    grouped_queries=_attend((1, 4, 4, 8), (1, 2, 6, 8), enable_gqa=True),
    rank2=_attend((4, 8), (6, 8)),
    rank5=_attend((2, 2, 2, 4, 8)),
    dynamic_length=_attend((1, 2, _LENGTH, 8)),
    bool_input=_attend(_Q, _K, attn_mask=mask(4, 6, values=_band)),
    bias_rank2=_attend(_Q, _K, attn_mask=tensor(4, 6)),
    bias_rank2_scale=_attend(_Q, _K, attn_mask=constant(4, 6), scale=0.7),
    bias_per_head=_attend(_Q, _K, attn_mask=constant(1, 3, 4, 6)),
    bias_per_key=_attend(_Q, _K, attn_mask=tensor(2, 1, 1, 6)),
)


@cases(op=(SDPA, "linear"), batch_first=[True, False], need_weights=[False, True], bias=[True, False], pairs=False)
def multi_head_attention(need_weights: bool, **options: Any) -> Call:
    return call(
        lambda attend, x, weights: attend(x, x, x, need_weights=weights)[: 1 + weights],
        layer(nn.MultiheadAttention, 8, 2, **options),
        tensor(2, 5, 8, values=_activations),
        need_weights,
    )


def _recurrent(kind: Any, name: str, **extra: Any) -> Any:
    @cases(
        name=name,
        pairs=False,
        num_layers=[1, 2],
        bidirectional=[False, True],
        batch_first=[False, True],
        bias=[True, False],
        **extra,
    )
    def declared(**options: Any) -> Call:
        return call(layer(kind, 4, 5, **options), tensor(3, 2, 4))

    return declared


lstm = _recurrent(nn.LSTM, "lstm", proj_size=[0, 3], vary=[ax.float16])
gru = _recurrent(nn.GRU, "gru", vary=[ax.float16])
lstm_forms = forms(
    "lstm",
    initial_state=call(layer(nn.LSTM, 4, 5), tensor(2, 2, 4), (tensor(1, 2, 5), tensor(1, 2, 5))),
    unbatched=call(layer(nn.LSTM, 4, 5), tensor(2, 4)).tagged("unbatched"),
    cell=call(layer(nn.LSTMCell, 4, 5), tensor(2, 4), (tensor(2, 5), tensor(2, 5))).about("lstm_cell"),
)
gru_forms = forms(
    "gru",
    initial_state=call(layer(nn.GRU, 4, 5), tensor(2, 2, 4), tensor(1, 2, 5)),
    cell=call(layer(nn.GRUCell, 4, 5), tensor(2, 4), tensor(2, 5)).about("gru_cell"),
)
rnn = forms(
    "rnn",
    tanh=call(layer(nn.RNN, 4, 5), tensor(3, 2, 4)).about("rnn_tanh"),
    relu=call(layer(nn.RNN, 4, 5, nonlinearity="relu"), tensor(3, 2, 4)).about("rnn_relu"),
)
