"""Each step from a model to its outputs, as a plain function of plain values.

The stages call these functions, and `etsuite reduce` copies their source into its scripts. So they use nothing of
etsuite but each other and the evaluator's core. They import torch and ExecuTorch in their bodies, so that a flow's
module can name them without loading either.
"""
