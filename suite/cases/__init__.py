"""Cases, and the vocabulary that declares them. This file and `case` import no torch; the other modules do.

    case       Case, Cases, Subject, Unavailable, ZERO_OUTPUT
    values     the domains that tensors are drawn from: between, exactly, indices, signed, positive, ...
    operands   tensor, weight, constant, state, layer, dynamic, scalar_input
    calls      call: a function and its operands, which builds a Subject
    declare    cases, Axis: one function, many cases
"""
