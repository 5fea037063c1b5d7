"""Judges a deep model layer by layer, since the bounds at its output are wide enough to hide a real error.

A stretch is one layer, or a few, as a small program with the inputs that they get in the model.

    layers    sorts the operators of a graph into layers
    cutting   makes a stretch of some layers
    judging   runs the stretches on the backend, and tells a fault of the model from one that only cutting causes
    saved     a stretch as a case of its own, for `etsuite explain`
"""
