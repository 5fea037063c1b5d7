"""Two views of a case's calls: each method by itself, and all the calls as one.

A case that names no methods calls only `forward`, and is its own view in both.
"""

import dataclasses

from etsuite.cases.case import Subject
from etsuite.steps.methods import all_calls, method_of

FORWARD = "forward"


def methods_of(subject: Subject) -> dict[str, Subject]:
    """Return each method as the `forward` of a subject, with its own samples and dynamic shapes."""
    if not subject.methods:
        return {FORWARD: subject}
    shapes = subject.dynamic_shapes or {}
    found = {}
    for name in dict.fromkeys(subject.methods):
        samples = [sample for method, sample in zip(subject.methods, subject.samples, strict=True) if method == name]
        module = method_of(subject.module, name)
        found[name] = Subject(module, samples, dynamic_shapes=shapes.get(name), strict=subject.strict)
    return found


def as_one_call(subject: Subject) -> Subject:
    """Return a subject whose `forward` makes all the calls. Its one sample holds the inputs of them all."""
    if not subject.methods:
        return subject
    module = all_calls(subject.module, subject.methods)
    return dataclasses.replace(subject, module=module, samples=[tuple(subject.samples)], calibration=(), methods=())


def check_methods(subject: Subject) -> None:
    """Raise a TypeError if the methods that a subject names do not fit its module or its samples."""
    if not subject.methods:
        return
    if isinstance(subject.methods, str) or len(subject.methods) != len(subject.samples):
        raise TypeError(f"methods={subject.methods!r} must name one method for each of the samples")
    for name in subject.methods:
        if not callable(getattr(subject.module, name, None)):
            raise TypeError(f"methods names {name}, and the module has no such method")
    if not isinstance(subject.dynamic_shapes, dict | None):
        raise TypeError("with several methods, dynamic_shapes must be a dict from a method's name to its shapes")
