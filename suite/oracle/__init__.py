"""Decides whether a backend's numbers are right. docs/oracle.md lists the rules, and the code gives their reasons.

No case and no flow has a tolerance. A flow states its precision, and the bound follows from the case.

    judge                 picks the rule for each output. Start here
    reference             what the float model gives, and how sensitive that is
    floats                the bound on a float output
    rounding              runs with the errors that a float backend may make
    quantized             the bounds on a quantized output, and on the loss from quantizing
    quantized_reference   what the quantized graph gives
    near_ties             runs with the roundings that an integer backend may make
    ties                  outputs that are indices
    parts                 outputs that were joined
    qdq                   reads quantize and dequantize nodes
    finding               the outcome for one output, and the error figures
    stretch               the oracle for a few layers of a quantized model
    loss_only             the oracle for a program that comes without its quantized graph
"""
