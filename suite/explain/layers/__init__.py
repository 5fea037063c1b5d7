"""Ranks a model's layers by what their quantization costs, and proposes some to leave in float."""
