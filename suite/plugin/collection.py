"""Makes a pytest item of each case on each flow, and settles which of them run, and in what order."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import pytest

from etsuite import graphs
from etsuite.cases.case import Case, Cases, case_seed, split_id
from etsuite.cases.catalogue import cases_in
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError, suggest
from etsuite.graphs.ids import GraphId, is_graph_id
from etsuite.operator_facts import short_op
from etsuite.plugin import planning, provenance
from etsuite.plugin.arguments import OPINFO_PREFIX, narrowing_arguments, take_built_in
from etsuite.plugin.execution import SLOT, Executor, Slot
from etsuite.plugin.messages import Message, Plan, Refusal, Shared
from etsuite.reports.results.record import Key

if TYPE_CHECKING:
    from etsuite.plugin.aiming import Ranking
    from etsuite.reach.selection import Choice


def item_name(case: Case, flow: TestFlow) -> str:
    """Name a case on a flow as pytest names a parametrized test: `softmax[dim=0-FLOW]`."""
    return f"{case.id[:-1]}-{flow.name}]" if case.id.endswith("]") else f"{case.id}[{flow.name}]"


class CaseItem(pytest.Item):
    def __init__(self, *, source: object, run: Callable[[pytest.Item], object], **options: Any) -> None:
        super().__init__(**options)
        self.source = source  # the Case or Cases that it came from
        self._run = run

    def runtest(self) -> None:
        self._run(self)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class BuiltInModule(pytest.Module):
    """Imported by its real name, so that a worker can import the same module."""

    def __init__(self, *, module: str, **options: Any) -> None:
        super().__init__(**options)
        self._module = module

    def _getobj(self) -> ModuleType:
        return importlib.import_module(self._module)


class GeneratedGraphs(BuiltInModule):
    """Holds the graphs that --et-case names. There is no list of them, so they have no file of their own."""

    def __init__(self, *, graphs: Sequence[GraphId], **options: Any) -> None:
        super().__init__(module="etsuite.graphs.generator", **options)
        self._graphs = graphs

    def collect(self) -> list[pytest.Item]:
        cases = Cases(lambda: map(self.obj.graph_case, self._graphs))
        return self.ihook.pytest_pycollect_makeitem(collector=self, name="graphs", obj=cases)


class _Declared(NamedTuple):
    """A case, the file that holds it, and the `Case` or `Cases` there that it came from."""

    case: Case
    collector: pytest.Module
    source: object


class Collector:
    def __init__(
        self,
        config: pytest.Config,
        flows: Sequence[TestFlow],
        executor: Executor,
        shared: Shared,
        send: Callable[[Message], None],
    ) -> None:
        self._config, self._flows, self._executor, self._shared, self._send = config, flows, executor, shared, send
        self.edit_loop = executor.edit_loop
        self._narrowed_by = narrowing_arguments(config)
        self._built_in = {entry.label: entry for entry in take_built_in(config)}
        self._ops = {short_op(op) for value in config.option.et_op or () for op in value.split(",")}
        named = config.option.et_case or ()
        self._graphs = list(dict.fromkeys(g for text in named if is_graph_id(text) for g in GraphId.parse(text)))
        self._ids = {*(text for text in named if not is_graph_id(text)), *map(str, self._graphs)}
        self._named_files = {
            (config.invocation_params.dir / a.partition("::")[0]).resolve() for a in config.args if "::" in a
        }
        cache = getattr(config, "cache", None)
        self._last_failed = cache.get("cache/lastfailed", {}) if cache and config.getoption("lf") else {}
        self._seen_ops: set[str] = set()
        self._seen_ids: set[str] = set()
        self._seen_names: set[tuple[str, str]] = set()
        self._marks: set[str] = set()
        self._selection = ""
        self._selected: set[Key] = set()  # in all shards
        self._choice: Choice | None = None
        self._declared: dict[str, _Declared] = {}  # by id: every case that was seen, in any tier
        self._rankings: dict[str, Ranking] = {}  # by flow
        self._refused = False

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Test files import torch, whose objects live for good. Looking for garbage among them takes a second."""
        with contextlib.ExitStack() as afterwards:
            if gc.isenabled():
                gc.disable()
                afterwards.callback(gc.enable)
                afterwards.callback(gc.freeze)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if isinstance(collector, pytest.Module) and not isinstance(collector, BuiltInModule):
            import torch

            torch.manual_seed(case_seed(self._config.option.et_seed, collector.path.name))  # for tensors made at import
        if isinstance(collector, pytest.Module) and self.edit_loop and self.edit_loop.tracker:
            self.edit_loop.tracker.case_files.add(collector.path.resolve())
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            report.result += [
                BuiltInModule.from_parent(collector, path=entry.path, nodeid=label, module=entry.module)
                for label, entry in self._built_in.items()
            ]
            if self._graphs:
                path = Path(graphs.__file__).with_name("generator.py")
                node = GeneratedGraphs.from_parent(
                    collector, path=path, nodeid="graphs/generator.py", graphs=self._graphs
                )
                report.result.append(node)
        elif type(collector) is pytest.Module and report.passed:
            _send_by_value(collector.obj)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._narrowed_by.append(f"{report.nodeid} ({report.outcome})")

    @pytest.hookimpl(trylast=True)
    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if SLOT in item.stash:
            self._seen_ids.add(item.stash[SLOT].case_id)

    def pytest_plugin_registered(self, plugin: object) -> None:
        if str(getattr(plugin, "__file__", "")).endswith("conftest.py"):
            _send_by_value(plugin)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Module, obj: object) -> list[pytest.Item] | None:
        if not isinstance(obj, Case | Cases):
            return None
        items: list[pytest.Item] = []
        for case in cases_in(obj):
            self._seen_ids.add(case.id)
            self._seen_ops.update(map(short_op, case.ops))
            self._declared.setdefault(case.id, _Declared(case, collector, obj))
            for flow in self._flows:
                if self._wanted(collector, case, flow, item_name(case, flow)):
                    items.append(self._item(_Declared(case, collector, obj), flow))
        return items

    def _item(self, declared: _Declared, flow: TestFlow) -> pytest.Item:
        case, collector, source = declared
        run = partial(self._executor.run, case=case)
        item = CaseItem.from_parent(collector, name=item_name(case, flow), source=source, run=run)
        item.stash[SLOT] = Slot(flow, case.id, case, isinstance(collector, BuiltInModule))
        self._mark(item, case)
        return item

    def _added_item(self, case: Case, flow: TestFlow) -> pytest.Item:
        """Return the item of a case that no tier holds. A generated call goes with the case that it starts from."""
        declared = self._declared.get(case.id) or self._declared[split_id(case.id)[0]]
        return self._item(declared._replace(case=case), flow)

    def _wanted(self, collector: pytest.Module, case: Case, flow: TestFlow, name: str) -> bool:
        entry = self._built_in.get(collector.nodeid) if isinstance(collector, BuiltInModule) else None
        if entry and entry.names:
            matched = {name, case.id, case.id.partition("[")[0]}.intersection(entry.names)
            self._seen_names.update((entry.label, match) for match in matched)
            if not matched:
                return False
        if self._ops or self._ids:
            return case.id in self._ids or not self._ops.isdisjoint(map(short_op, case.ops))
        by_node_id = bool(entry and entry.names) or collector.path.resolve() in self._named_files
        by_flag = self._config.option.et_tier == "full" or (entry is not None and "opinfo" in case.tags)
        if self._shared.recording and not self._config.option.et_tier:
            by_flag = by_flag or self._shared.recording.calls_for((flow.name, case.id))
        return case.smoke or by_node_id or by_flag or f"{collector.nodeid}::{name}" in self._last_failed

    def _mark(self, item: pytest.Item, case: Case) -> None:
        for tag in sorted(tag for tag in case.tags if tag.isidentifier() and not tag.startswith("_")):
            if tag not in self._marks:
                self._marks.add(tag)
                self._config.addinivalue_line("markers", f"{tag}: an etsuite tag")
            item.add_marker(tag)

    @pytest.hookimpl(tryfirst=True, specname="pytest_collection_modifyitems")
    def pytest_collection_modifyitems_first(self, items: list[pytest.Item]) -> None:
        """Add generated and aimed cases before `-k` and `-m` choose."""
        before = len(items)
        for case in self._named_calls():
            self._seen_ids.add(case.id)
            items += [self._added_item(case, flow) for flow in self._flows]
        if self._shared.recording or self._config.option.et_minutes:
            for flow in self._flows:
                self._rankings[flow.name] = ranking = self._rank(flow, items)
                items += [self._added_item(case, flow) for case in ranking.added]
        if len(items) > before:  # pytest counts what such reports hold
            report = pytest.CollectReport("", "passed", None, list(items[before:]))
            self._config.hook.pytest_collectreport(report=report)

    def _named_calls(self) -> list[Case]:
        """Return the generated calls that --et-case names."""
        named = sorted(case_id for case_id in self._ids - self._seen_ids if split_id(case_id)[1])
        if not named:
            return []
        from etsuite.cases.generated.crossing import call_with_id

        declared = {case_id: found.case for case_id, found in self._declared.items()}
        return [case for case_id in named if (case := call_with_id(case_id, declared))]

    def _rank(self, flow: TestFlow, items: list[pytest.Item]) -> Ranking:
        from etsuite.plugin import aiming  # it imports NumPy

        slots = [item.stash[SLOT] for item in items if SLOT in item.stash and item.stash[SLOT].flow is flow]
        collected = {slot.case_id: slot.case for slot in slots}
        by_node_id = any("::" in argument for argument in self._narrowed_by)
        spare = None
        if not (self._ops or self._ids or self._config.option.et_tier or by_node_id):
            spare = {case_id: found.case for case_id, found in self._declared.items() if case_id not in collected}
        return aiming.rank_flow(self._config, flow.name, collected, spare, self._shared, self.edit_loop)

    def _by_worth(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Sort items by their flow's ranking. Several flows take turns, so that a time limit cuts all alike."""
        turns = {(flow, case): at for flow, ranking in self._rankings.items() for at, case in enumerate(ranking.order)}
        return sorted(items, key=lambda item: turns.get(item.stash[SLOT].key, 0) if SLOT in item.stash else -1)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        try:
            kept = self._select(items)
        except UsageError as error:
            self._refuse(str(error))
            items.clear()
            return
        self._selection = planning.digest(kept, self._shared.shard_durations)
        self._selected = {item.stash[SLOT].key for item in kept if SLOT in item.stash}
        if shard := self._config.option.et_shard:
            kept = planning.shard(kept, shard[0], shard[1], self._shared.shard_durations)
        if dropped := set(items).difference(kept):
            self._config.hook.pytest_deselected(items=list(dropped))
        longest_first = hasattr(self._config, "workerinput") and not self._rankings
        if not self._config.option.et_minutes:
            kept = planning.order(kept, self._flows, self._shared.durations if longest_first else None)
        items[:] = kept

    def _select(self, items: list[pytest.Item]) -> list[pytest.Item]:
        for flag, wanted, seen in (("--et-op", self._ops, self._seen_ops), ("--et-case", self._ids, self._seen_ids)):
            for name in sorted(wanted - seen):
                raise UsageError(f"{flag} {name}: no case matches.{suggest(name, seen)}")
        for entry in self._built_in.values():
            for name in entry.names or ():
                if (entry.label, name) not in self._seen_names:
                    raise UsageError(f"{entry.label}::{name}: no such case.{suggest(name, self._seen_ids)}")
        if self._ops or self._ids:
            items = [
                i for i in items if isinstance(i, CaseItem) or (SLOT in i.stash and i.stash[SLOT].case_id in self._ids)
            ]
        items = _without_repeats(items)
        if self._rankings:
            items = self._by_worth(items)
        return self._select_changed(items) if self._shared.recording else items

    def _select_changed(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Tests that take no `test_runner` stay, since nothing is known of what they reach."""
        assert self.edit_loop
        cases = {item.stash[SLOT].key: item for item in items if SLOT in item.stash}
        if not cases:
            return items
        added = {(flow, case.id) for flow, ranking in self._rankings.items() for case in ranking.added}
        self._choice = self.edit_loop.choose({key: item.path for key, item in cases.items()}, added)
        self._choice.lines += [f"  {line}" for ranking in self._rankings.values() for line in ranking.lines]
        return [*(cases[key] for key in self._choice.cases), *(item for item in items if SLOT not in item.stash)]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._refused:
            return
        plan = {flow.name: list[str]() for flow in self._flows if self._selected}  # a shard may have none of the cases
        for slot in (item.stash[SLOT] for item in session.items if SLOT in item.stash):
            plan.setdefault(slot.flow.name, []).append(slot.case_id)
        if self._shared.selection not in ("", self._selection):
            self._refuse(
                "cannot resume: these arguments select other cases than the interrupted run's. If they are the same, "
                "write --et-report-dir=DIR with the equals sign: without it, pytest looks for its settings near DIR."
            )
        elif session.items and not plan and not self._choice:
            self._refuse(
                "--flow has nothing to run: no collected test takes etsuite's test_runner fixture or is a Case. "
                "Use `etsuite run` for the built-in cases, or --noconftest if a conftest.py has its own test_runner."
            )
        else:
            deselected = sorted(self._seen_ids.difference(case for _, case in self._selected))
            if not self._config.option.et_opinfo:
                deselected.append(f"{OPINFO_PREFIX}*")
            packages = provenance.packages(self._flows)
            self._send(Plan(plan, self._selection, packages, deselected, self._narrowed_by, self._choice))
        if self._refused:
            session.items.clear()

    def _refuse(self, message: str) -> None:
        self._refused = True
        self._send(Refusal(message))


def _send_by_value(module: Any) -> None:
    """Have a test file's classes pickled whole, since a worker may not be able to import them."""
    with contextlib.suppress(ValueError):
        if module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)


def _source(item: pytest.Item) -> object:
    return item.source if isinstance(item, CaseItem) else (item.path, item.nodeid)


def _without_repeats(items: list[pytest.Item]) -> list[pytest.Item]:
    """Keep one item of a Case that two files import. Refuse two different cases with the same id."""
    kept, first = [], dict[tuple[str, str], pytest.Item]()
    for item in items:
        if slot := item.stash.get(SLOT, None):
            other = first.setdefault(slot.key, item)
            if other is not item:
                if _source(other) != _source(item):
                    raise UsageError(
                        f"two cases have the id {slot.case_id}: {other.nodeid} and {item.nodeid}. Rename one."
                    )
                continue
        kept.append(item)
    return kept
