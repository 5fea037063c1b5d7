"""A flow's settings, which `--flow NAME+OPTION=VALUE` chooses without a Python file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from etsuite.flow.definition import Option, TestFlow

SEPARATOR = "+"  # which means nothing to a shell, a glob or a comma-separated list


class BadSetting(ValueError):
    """A setting that the flow cannot take."""


@dataclass(frozen=True)
class _Factory:
    """A flow's factory, with the flow that it gave for the defaults. That shows which fields were replaced since."""

    make: Callable[..., TestFlow]
    original: TestFlow

    def __call__(self, name: str, **values: Any) -> TestFlow:
        return self.make(name, **values)


def with_options(factory: Callable[..., TestFlow], name: str, *options: Option) -> TestFlow:
    """Return the flow that `factory(name, **defaults)` makes. `--flow` calls the factory again for other choices."""
    flow = factory(name, **{option.name: option.choices[0] for option in options})
    return dataclasses.replace(flow, options=options, factory=_Factory(factory, flow))


def configure(flow: TestFlow, settings: Sequence[str]) -> TestFlow:
    """Return the flow with these settings, each as OPTION=VALUE. Its name carries those that are not the default."""
    chosen = _positions(flow, settings)
    changed = [f"{o.name}={o.spellings[chosen[o.name]]}" for o in flow.options if chosen.get(o.name)]
    if not changed:
        return flow
    if not isinstance(flow.factory, _Factory):
        raise BadSetting(f"{flow.name} lists options, and nothing applies them. Make it with with_options")
    original = flow.factory.original
    values = {option.name: option.choices[chosen.get(option.name, 0)] for option in flow.options}
    configured = flow.factory(original.name, **values)

    replaced = _replaced_fields(flow, original)
    for name in replaced:
        if name != "description" and not _are_alike(getattr(original, name), getattr(configured, name)):
            raise BadSetting(
                f"{flow.name} has a {name} of its own, and {', '.join(changed)} would replace it. "
                "Leave the option out, or give the flow options of its own with with_options"
            )
    return dataclasses.replace(configured, **replaced, name=SEPARATOR.join([flow.name, *changed]), aliases=())


def _positions(flow: TestFlow, settings: Sequence[str]) -> dict[str, int]:
    """Return the position of each setting's value among the choices of its option."""
    known, chosen = {option.name.lower(): option for option in flow.options}, dict[str, int]()
    for setting in settings:
        name, _, value = (part.strip().lower() for part in setting.partition("="))
        if not (option := known.get(name.replace("-", "_"))):
            listed = f"Its options are {', '.join(known)}" if known else "It has no options"
            raise BadSetting(f"{flow.name} has no option {name}. {listed}")
        if value not in (spellings := [spelling.lower() for spelling in option.spellings]):
            raise BadSetting(f"{option.name} cannot be {value or 'empty'}. Choose from {', '.join(option.spellings)}")
        if chosen.setdefault(option.name, spellings.index(value)) != spellings.index(value):
            raise BadSetting(f"{option.name} is given twice")
    return chosen


def _replaced_fields(flow: TestFlow, original: TestFlow) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(flow)} - {"name", "aliases", "options", "factory"}
    return {name: getattr(flow, name) for name in sorted(names) if getattr(flow, name) is not getattr(original, name)}


def _are_alike(first: Any, second: Any) -> bool:
    """Two calls of a factory make functions that are never equal, but that a worker would get as the same bytes."""
    return bool(first == second) or cloudpickle.dumps(first) == cloudpickle.dumps(second)
