"""A flow's settings, which `--flow NAME+OPTION=VALUE` chooses without a Python file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etsuite.flow.definition import TestFlow

SEPARATOR = "+"  # which means nothing to a shell, a glob or a comma-separated list


@dataclass(frozen=True)
class Option:
    """A keyword argument of a flow's factory. The first of its `choices` is the default."""

    name: str
    choices: Sequence[Any]
    description: str = ""

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f"name={self.name!r} must be an identifier")
        if isinstance(self.choices, str) or not self.choices:
            raise TypeError(f"choices={self.choices!r}: give a list of values, with the default first")

    @property
    def spellings(self) -> list[str]:
        return [str(choice).lower() if isinstance(choice, bool) else str(choice) for choice in self.choices]


def with_options(factory: Callable[..., TestFlow], name: str, *options: Option) -> TestFlow:
    """The flow that `factory(name, **defaults)` makes. `--flow` calls the factory again for other choices."""
    flow = factory(name, **{option.name: option.choices[0] for option in options})
    return dataclasses.replace(flow, options=options, factory=factory)


def configure(flow: TestFlow, settings: Sequence[str]) -> TestFlow:
    """Each setting is OPTION=VALUE. The new flow's name carries those that are not the default."""
    known, chosen = {option.name.lower(): option for option in flow.options}, dict[str, int]()
    for setting in settings:
        name, _, value = (part.strip().lower() for part in setting.partition("="))
        if not (option := known.get(name.replace("-", "_"))):
            listed = f"Its options are {', '.join(known)}" if known else "It has no options"
            raise ValueError(f"{flow.name} has no option {name}. {listed}")
        if value not in (spellings := [spelling.lower() for spelling in option.spellings]):
            raise ValueError(f"{option.name} cannot be {value or 'empty'}. Choose from {', '.join(option.spellings)}")
        if chosen.setdefault(option.name, spellings.index(value)) != spellings.index(value):
            raise ValueError(f"{option.name} is given twice")
    changed = [f"{o.name}={o.spellings[chosen[o.name]]}" for o in flow.options if chosen.get(o.name)]
    if not changed or not flow.factory:
        return flow
    values = {option.name: option.choices[chosen.get(option.name, 0)] for option in flow.options}
    return dataclasses.replace(
        flow.factory(flow.name, **values), name=SEPARATOR.join([flow.name, *changed]), aliases=()
    )
