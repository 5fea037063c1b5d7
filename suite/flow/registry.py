"""Finds flows by name, glob or file."""

import contextlib
import difflib
import fnmatch
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from etsuite.flow.definition import Requirement, TestFlow
from etsuite.flow.exits import ONLY_IN_A_SCRIPT
from etsuite.flow.options import SEPARATOR, BadSetting, configure


class UsageError(Exception):
    """Wrong usage. The message gives the cause, and how to fix it."""


@contextlib.contextmanager
def users_code(what_failed: str) -> Iterator[None]:
    """Whatever ends a user's or a vendor's code is wrong usage. `sys.exit(0)` must not pass for success."""
    try:
        yield
    except (UsageError, KeyboardInterrupt):
        raise
    except SystemExit as error:
        raise UsageError(f"{what_failed}: it called sys.exit({error.code!r}). {ONLY_IN_A_SCRIPT}") from error
    except BaseException as error:
        raise UsageError(f"{what_failed}: {type(error).__name__}: {error}") from error


def import_file(path: Path) -> ModuleType:
    """Import a user's file as a script would run, such that its classes can be sent to a worker."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    path = path.resolve()
    name = f"_etsuite_file_{path.stem}_{abs(hash(path))}"
    if name in sys.modules:
        return sys.modules[name]
    # A conftest or an entry point may have imported it. A second copy would define each of its flows again.
    if (known := sys.modules.get(path.stem)) and Path(getattr(known, "__file__", None) or "").resolve() == path:
        cloudpickle.register_pickle_by_value(known)
        return known
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path}: not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        with users_code(f"{path} failed to import"):
            spec.loader.exec_module(module)
    except UsageError:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)
    return module


def suggest(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _as_flows(value: Any, source: str) -> list[TestFlow]:
    with users_code(f"{source} failed"):
        value = value() if callable(value) else value
        flows = list(value) if isinstance(value, Iterable) else [value]
    for flow in flows:
        if not isinstance(flow, TestFlow):
            raise UsageError(f"{source} gives a {type(flow).__name__}, not a TestFlow")
    return flows


class Registry:
    """The flows of the `etsuite.flows` entry points, and any `extra` ones from conftest hooks."""

    def __init__(self, extra: Iterable[Any] = ()) -> None:
        self.flows: dict[str, TestFlow] = {}
        self.broken: dict[str, str] = {}  # entry point -> its error
        self._sources: dict[str, list[tuple[TestFlow, str]]] = {}
        self._configured: dict[str, str] = {}  # for each flow with options, what --flow takes to make it
        for entry in importlib.metadata.entry_points(group="etsuite.flows"):
            try:
                with users_code(f"{entry.value} failed to load"):
                    self._add(entry.load(), entry.value)
            except UsageError as error:  # one vendor's plugin must not take the others down
                self.broken[entry.name] = str(error)
        for value in extra:
            self._add(value, "a pytest_etsuite_flows hook")

    def _add(self, value: Any, source: str) -> list[TestFlow]:
        flows = _as_flows(value, source)
        for flow in flows:
            self.flows.setdefault(flow.name, flow)
            for name in (flow.name, *flow.aliases):
                owners = self._sources.setdefault(name.lower(), [])
                if not any(owner is flow for owner, _ in owners):
                    owners.append((flow, source))
        return flows

    def conflict(self, name: str) -> str | None:
        owners = self._sources.get(name.lower(), [])
        if len(owners) < 2:
            return None
        return f"two flows are named {name}: one from {owners[0][1]}, one from {owners[1][1]}. Rename one."

    def select(self, specs: Sequence[str]) -> list[TestFlow]:
        """The flows that the values of --flow name, in order and each once."""
        terms = [term.strip() for spec in specs for term in spec.split(",") if term.strip()]
        if not terms:
            raise UsageError("--flow needs a name. `etsuite flows` lists them.")
        found = [flow for term in terms for flow in self._find(term)]
        for flow in found:
            if conflict := self.conflict(flow.name):
                raise UsageError(conflict)
        return list({flow.name: flow for flow in found}.values())

    def spec_of(self, flow: TestFlow) -> str:
        """What to pass to --flow to get this flow again."""
        if flow.name in self._configured:
            return self._configured[flow.name]
        source = self._sources[flow.name.lower()][0][1]
        return source if source.rpartition(":")[0].endswith(".py") else flow.name

    def _find(self, term: str) -> list[TestFlow]:
        if term.lower() not in self._sources and (setting := re.search(r"\W\s*[\w-]+\s*=[^/:]*$", term)):
            return self._with_settings(term, setting.start())
        location, _, attribute = term.rpartition(":")
        if location.endswith(".py"):
            return self._from_file(Path(location), attribute)
        if term.endswith(".py"):
            raise UsageError(f"--flow {term}: name the flow too, as {term}:NAME")
        if location and term.lower() not in self._sources:
            return self._from_provider(location, attribute)
        for plugin in fnmatch.filter(self.broken, term.lower()):
            if term.lower() not in self._sources:  # a glob would leave out that plugin's flows
                raise UsageError(f"--flow {term}: the plugin {plugin} is broken: {self.broken[plugin]}")
        if matches := fnmatch.filter(self._sources, term.lower()):
            return [self._sources[name][0][0] for name in matches]
        broken = "".join(f"\nThe plugin {name} is broken: {error}" for name, error in self.broken.items())
        hint = suggest(term.lower(), self._sources)
        raise UsageError(f"--flow {term}: no such flow.{hint} `etsuite flows` lists them.{broken}")

    def _with_settings(self, term: str, start: int) -> list[TestFlow]:
        if term[start] != SEPARATOR:
            raise UsageError(f"--flow {term}: give options as NAME+OPTION=VALUE. `etsuite flows NAME` lists them.")
        found = []
        for plain in self._find(term[:start]):
            if conflict := self.conflict(plain.name):
                raise UsageError(conflict)
            with users_code(f"--flow {term} failed"):
                try:
                    flow = configure(plain, term[start + 1 :].split(SEPARATOR))
                except BadSetting as error:
                    raise UsageError(f"--flow {term}: {error}.") from None
            self._configured[flow.name] = self.spec_of(plain) + flow.name.removeprefix(plain.name)
            found.append(flow)
        return found

    def _from_provider(self, prefix: str, name: str) -> list[TestFlow]:
        """`PREFIX:NAME` asks the function registered as PREFIX in `etsuite.flow_providers`."""
        providers = importlib.metadata.entry_points(group="etsuite.flow_providers")
        if prefix.lower() not in providers.names:
            raise UsageError(f"--flow {prefix}:{name}: unknown prefix.{suggest(prefix, providers.names)}")
        source = f"{prefix}:{name}"
        if known := self._sources.get(source.lower()):
            return [known[0][0]]
        with users_code(f"--flow {source} failed to load"):
            return self._add(providers[prefix.lower()].load()(name), source)

    def _from_file(self, path: Path, name: str) -> list[TestFlow]:
        module, source = import_file(path), f"{path}:{name}"
        named = {flow.name: flow for flow in vars(module).values() if isinstance(flow, TestFlow)}
        if not hasattr(module, name) and name not in named:
            raise UsageError(f"{path} defines no {name}.{suggest(name, [*vars(module), *named])}")
        return self._add(named.get(name) or getattr(module, name), source)


def unmet_requirements(flow: TestFlow) -> list[Requirement]:
    """What the flow lacks here. It is a `UsageError` if one of the functions that are asked before any case fails."""
    with users_code(f"a requirement of the flow {flow.name} could not be checked"):
        missing = flow.missing()
    if all(requirement.to_run_only for requirement in missing):
        with users_code(f"processor= of the flow {flow.name} failed"):
            flow.processor()
        for name, function in (("env", flow.env), ("tools", flow.tools)):
            with users_code(f"{name}= of the flow {flow.name} failed"):
                value = function()
            if not isinstance(value, Mapping) or not all(isinstance(text, str) for text in (*value, *value.values())):
                raise UsageError(f"{name}= of the flow {flow.name} must return a dict of strings, not {value!r}")
    return missing


def describe_need(requirement: Requirement) -> str:
    return f"needs {requirement.what}. To fix: {requirement.mend}"


def require(flows: Iterable[TestFlow]) -> None:
    """Refuse flows that cannot even lower on this machine."""
    problems = [
        f"the flow {flow.name} {describe_need(requirement)}"
        for flow in flows
        for requirement in unmet_requirements(flow)
        if not requirement.to_run_only
    ]
    if problems:
        raise UsageError("\n".join(problems))
