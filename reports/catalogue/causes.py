"""Group failures by cause, and say whose fault each is.

Failures that the catalogue knows are grouped by their fault. Other errors share a cause when they were raised in the
same place, and their messages are the same but for numbers and names: one `raise` can relay many errors of a runtime
or a compiler. Wrong numbers have no useful message, so they are grouped by the operator or axis that best sets them
apart from the cases that were right.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import msgspec

from etsuite.reports.results.record import FAILING, OUT_OF_BOUNDS, WRONG_NUMBERS, Culprit, Result
from etsuite.reports.results.signatures import signature
from etsuite.reports.results.text import clip, first_line, place, some, verdict_at
from etsuite.reports.store.folder import Run

_JUDGED = WRONG_NUMBERS | {"pass", "fallback", "unmet"}
_NOT_AN_AXIS = frozenset({"float32", "smoke", "full"})
_AXIS_CONTRAST = 2  # cases on an axis must fail this many times as often as the others, for it to be blamed
_WHOLE_FLOW_OPERATORS = 20  # with this many operators wrong, and most cases, the fault is in none of them

_WRONG = {"mismatch": "gives wrong numbers", "imprecise": "gives imprecise numbers", "quant_loss": "loses the signal"}
_FAILS = {"error": "raises", "crash": "crashes", "timeout": "runs out of time", "flaky": "fails on some runs"}

_FOLDERS = re.compile(r"(?<![\w:/])(?:/[\w.+-]+)+/")
_RUNTIME_STATUS = re.compile(r":? \((?:[^()]|\(\))*0x[0-9a-f]+\)$")  # follows a logged cause, and adds nothing to it

# ("fault", its id), ("operator", "gelu"), ("axis", "float16"), ("message", its signature), ("flow", its name)
# or ("unmet", the requirements)
Trait = tuple[str, str]
Group = tuple[Trait, list[Result]]


@dataclass
class Cause:
    verdict: str
    stage: str
    fault: str  # "case", "export", "quantizer", "backend", "portable kernel", "etsuite", or empty for not_run
    trait: Trait
    results: list[Result]
    culprit: Culprit | None = None  # where all of them were raised, or whom their runner blamed for wrong numbers

    @cached_property
    def flows(self) -> list[str]:
        return sorted({result.flow for result in self.results})

    @cached_property
    def operators(self) -> list[str]:
        return _commonest_first(op for result in self.results for op in result.about)

    @cached_property
    def axes(self) -> list[str]:
        """The axes that every one of the failures is on."""
        return sorted(set.intersection(*(set(result.tags) for result in self.results)) - _NOT_AN_AXIS)

    @cached_property
    def example(self) -> Result:
        """The plainest of the failures: the one to start from."""
        return min(self.results, key=lambda r: (len(r.about), len(r.tags), len(r.case), r.case, r.flow))

    @property
    def catalogued(self) -> str:
        """The id of its fault, if the catalogue has it."""
        return self.trait[1] if self.trait[0] == "fault" else ""

    @cached_property
    def title(self) -> str:
        if self.catalogued:
            return first_line(self.example.fault_title)
        return first_line(f"{place(self.culprit)}: {self._what_fails}") if self.culprit else self._what_fails

    @property
    def _what_fails(self) -> str:
        total = len(self.results)
        return self._in_words(f"all {total:,} are " if total > 1 else "")

    @property
    def sentence(self) -> str:
        """The title, as a sentence that can stand first."""
        kind = self.trait[0]
        if self.catalogued:
            return f"{self.title} (known as {self.catalogued})."
        if kind == "unmet":
            return f"The program is right, but it misses {self.title}."
        if kind == "message":
            subject = f"The {self.stage} stage" if self.stage else "The case"
            link = " in" if self.culprit else ":"
            return f"{subject} {_FAILS.get(self.verdict, 'fails')}{link} {self.title}"
        link = "on inputs that are" if kind == "axis" else "for"
        subject = first_line(self.culprit.name) if self.culprit else f"The {self.fault}"
        return f"{subject} {_WRONG[self.verdict]} {link} {self._what_fails}."

    @property
    def reason(self) -> str:
        """For a file that is kept: with no count or line that would go stale, and no folder of this machine."""
        if self.catalogued:
            return f"{self.catalogued}: {self.title}"
        text = _FOLDERS.sub("", self._in_words(""))
        if self.culprit:
            text = first_line(f"{self.culprit.name}: {text}")
        return f"{self.fault}: {text}" if self.verdict in FAILING else text

    def _in_words(self, all_are: str) -> str:
        kind, name = self.trait
        axes = all_are + " and ".join(self.axes) if self.axes else ""
        if kind == "axis":
            text, detail = " and ".join(self.axes), [some(self.operators)]
        elif kind == "operator":
            text, detail = name, [axes]
        elif kind == "unmet":
            text, detail = name, []
        elif kind == "flow":
            text, detail = "most of what the flow runs", [some(self.operators)]
        else:
            message = _RUNTIME_STATUS.sub("", first_line(_error_text(self.example)))
            text, detail = clip(message, 200) or "no message", [some(self.operators), axes]
        details = "; ".join(filter(None, detail))
        return first_line(f"{text} ({details})" if details else text)

    @property
    def label(self) -> str:
        return verdict_at(self.verdict, self.stage) + (f", {self.fault}" if self.fault else "")

    def as_dict(self) -> dict[str, object]:
        return {
            "verdict": self.verdict,
            "stage": self.stage,
            "fault": self.fault,
            "title": self.title,
            "catalogued": self.catalogued,
            "culprit": msgspec.to_builtins(self.culprit),
            "count": len(self.results),
            "flows": self.flows,
            "command": self.example.command,
            "cases": [{"flow": result.flow, "case": result.case} for result in self.results],
        }


def causes_in(run: Run, failures: Iterable[Result]) -> list[Cause]:
    """Group some failures of a run by their causes, the largest first."""
    return group_causes(failures, run.results, run.info.non_delegating)


def group_causes(
    failures: Iterable[Result], among: Sequence[Result], non_delegating: Collection[str] = ()
) -> list[Cause]:
    """Group failures by their causes, the largest first.

    `among` is their whole run: what passed shows what is not to blame. So does a flow that neither delegates nor
    quantizes, since it shows what a case does with no backend at all.
    """
    quantized = {result.flow for result in among if result.quantized_ops is not None}
    plain_flows = set(non_delegating) - quantized
    plain_failures = {r.case: r for r in among if r.flow in plain_flows and r.verdict in FAILING and r.conclusive}
    judged = defaultdict(list)
    for result in among:
        if result.verdict in _JUDGED:
            judged[result.flow].append(result)

    groups: dict[tuple[str, str, str, Trait, Culprit | None], list[Result]] = defaultdict(list)
    wrong = defaultdict(list)
    for result in failures:
        has_backend = result.flow not in plain_flows
        fault = whose_fault(result, plain_failures.get(result.case), result.flow in quantized, has_backend)
        if result.fault:
            groups[result.verdict, result.stage, fault, ("fault", result.fault), None].append(result)
        elif result.verdict == "unmet":
            groups[result.verdict, result.stage, fault, ("unmet", " and ".join(result.unmet)), None].append(result)
        elif result.verdict in WRONG_NUMBERS and not result.suite_error:
            # How far off the numbers are differs from case to case of one bug.
            verdict = "mismatch" if result.verdict in OUT_OF_BOUNDS else result.verdict
            wrong[result.flow, verdict, result.stage, fault, result.culprit].append(result)
        else:
            # Where a case was when its time ran out is chance.
            culprit = None if result.verdict == "timeout" else result.culprit
            trait = "message", signature(_error_text(result))
            groups[result.verdict, result.stage, fault, trait, culprit].append(result)
    for (flow, verdict, stage, fault, culprit), results in wrong.items():
        # A case that the backend took says nothing for a portable kernel, and the reverse.
        delegated = {bool(result.delegates) for result in results}
        right = [r for r in judged[flow] if r.verdict not in WRONG_NUMBERS and bool(r.delegates) in delegated]
        for trait, members in _joined(list(_explain(results, right)), right):
            groups[verdict, stage, fault, trait, culprit] += members

    causes = []
    for (worst, stage, fault, trait, culprit), results in groups.items():
        only_imprecise = all(result.verdict == "imprecise" for result in results)
        causes.append(Cause("imprecise" if only_imprecise else worst, stage, fault, trait, results, culprit))
    return sorted(causes, key=lambda c: (-len(c.results), c.verdict, c.stage, c.fault, c.trait, str(c.culprit)))


def whose_fault(result: Result, plain: Result | None = None, quantized: bool = False, has_backend: bool = True) -> str:
    """Say whose fault a failure is: what the worker saw, or else what the results suggest.

    `plain` is the same case's failure on a flow with no backend, if the run has one. `quantized` and `has_backend`
    describe the result's own flow.
    """
    if result.suite_fault:
        return "etsuite"
    if result.at_fault:
        return result.at_fault
    if result.verdict == "not_run":
        return ""
    if result.stage == "export":
        # The float model has exported already, for the reference.
        return "quantizer" if quantized else "export"
    if result.verdict == "invalid" or result.stage in ("build", "reference"):
        return "case"
    if result.wrong_before_lowering or result.stage == "quantize":
        return "quantizer"

    without_backend = not has_backend or (plain is not None and _fail_alike(plain, result))
    if result.stage in ("lower", "serialize"):
        return "export" if without_backend else "backend"
    if result.stage not in ("run", "compare") or result.evidence not in ("runtime", "none"):
        return "backend"
    if result.delegates:
        return "portable kernel" if without_backend and result.cpu_ops and not result.taken else "backend"
    # A worker that died may not have reported its delegates: zero then proves nothing.
    counted = result.verdict not in ("crash", "timeout") or result.cpu_ops
    return "portable kernel" if counted or without_backend else "backend"


def _fail_alike(first: Result, second: Result) -> bool:
    if (first.verdict, first.stage) != (second.verdict, second.stage):
        return False
    return first.verdict in WRONG_NUMBERS or signature(first.message) == signature(second.message)


def _error_text(result: Result) -> str:
    return result.suite_error or result.message


def _traits(result: Result) -> set[Trait]:
    return {("operator", op) for op in result.about} | {("axis", t) for t in result.tags if t not in _NOT_AN_AXIS}


def _count_traits(results: list[Result]) -> Counter[Trait]:
    operators = Counter(chain.from_iterable(set(result.about) for result in results))
    axes = Counter(chain.from_iterable(set(result.tags) for result in results))
    kinds = {"operator": operators, "axis": axes}
    return Counter({(kind, name): number for kind, counts in kinds.items() for name, number in counts.items()})


def _explain(wrong: list[Result], right: list[Result]) -> Iterator[Group]:
    """Cover one flow's wrong results with few traits, taking first the one that holds most of them and fewest right."""
    if len(wrong) > len(right) and _spread_over_plain_cases(wrong):
        yield ("flow", wrong[0].flow), wrong
        return

    left = dict(enumerate(wrong))
    holders: dict[Trait, set[int]] = defaultdict(set)
    for index, result in left.items():
        for trait in _traits(result):
            holders[trait].add(index)
    innocent = _count_traits(right)

    def strength(trait: Trait) -> float:
        guilty = len(holders[trait])
        rate = guilty / (guilty + innocent[trait])
        if trait[0] == "axis":
            others = len(left) - guilty
            rate_elsewhere = others / max(others + len(right) - innocent[trait], 1)
            if guilty < 2 or rate < min(_AXIS_CONTRAST * rate_elsewhere, 1):
                return 0
        return guilty * rate

    while holders:
        # On a tie the operator is blamed: it is the narrower claim.
        best = max(holders, key=lambda trait: (strength(trait), trait))
        if not strength(best):
            break
        members = sorted(holders[best])
        if best[0] == "axis":
            # An operator that is mostly wrong off the axis too explains its own cases better.
            broken = {t for t in holders if t[0] == "operator" and len(holders[t] - holders[best]) > innocent[t]}
            members = [index for index in members if not broken & _traits(left[index])] or members
        yield best, [left[index] for index in members]
        for index in members:
            for trait in _traits(left.pop(index)):
                holders[trait].discard(index)
                if not holders[trait]:
                    del holders[trait]

    for result in left.values():
        yield ("message", signature(result.message)), [result]


def _joined(groups: list[Group], right: list[Result]) -> list[Group]:
    """Join the groups whose cases all have one operator.

    A bug that needs a layout or a neighbour fails few of its operator's cases, so each neighbour looks guiltier.
    """
    innocent = _count_traits(right)
    while True:
        holders = defaultdict(list)
        for group in groups:
            for operator in set.intersection(*(set(result.about) for result in group[1])):
                holders[operator].append(group)
        shared = [operator for operator, own in holders.items() if len(own) > 1]
        if not shared:
            return groups
        cases = {operator: [result for _, members in holders[operator] for result in members] for operator in shared}
        best = max(shared, key=lambda operator: (len(cases[operator]), -innocent["operator", operator], operator))
        groups = [(("operator", best), cases[best]), *(group for group in groups if group not in holders[best])]


def _spread_over_plain_cases(wrong: list[Result]) -> bool:
    plain = (result for result in wrong if _NOT_AN_AXIS.issuperset(result.tags))
    return len({op for result in plain for op in result.about}) >= _WHOLE_FLOW_OPERATORS


def _commonest_first(names: Iterable[str]) -> list[str]:
    counts = Counter(names)
    return sorted(counts, key=lambda name: (-counts[name], name))
