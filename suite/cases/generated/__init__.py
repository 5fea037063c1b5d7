"""Generated calls: a declared case with up to three more choices, such as `softmax[2x3x4x5+rank3+dim=-2]`.

The id is the case's own, with each choice after a plus sign. It is all that it takes to make the call again.

    aten_call   a declared case as one call of an ATen overload, with its arguments by name
    arguments   the other values and overloads that the schema allows
    choices     what each choice does to such a call, and which ones an operator offers
    contexts    the choices that put a call among neighbours
    crossing    calls in which every two choices meet
"""
