"""Join the shards and flows of one night into one run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from etsuite.reports.results.record import Key, ReportError, Result, RunInfo
from etsuite.reports.results.text import some
from etsuite.reports.store.folder import Run


def merge_runs(runs: Sequence[Run], out: Path, allow_missing: bool = False) -> Run:
    """The runs as one, not yet stored. With `allow_missing`, a missing shard only makes it incomplete."""
    _check_alike(runs)
    missing = missing_shards(runs)
    if missing and not allow_missing:
        raise ReportError(f"{'; '.join(missing)}. Run what is missing, or merge without it with --allow-missing.")

    results: dict[Key, Result] = {}
    source: dict[Key, Path] = {}
    plan: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        for result in run.results:
            if result.key in results:
                raise ReportError(
                    f"{source[result.key]} and {run.folder} both hold {result.case} on {result.flow}. "
                    "Give each shard and flow once; to compare two runs, use etsuite diff."
                )
            results[result.key], source[result.key] = result, run.folder
        for flow, cases in run.info.plan.items():
            plan[flow] += cases

    infos = [run.info for run in runs]
    info = RunInfo(
        complete=not missing and all(info.complete for info in infos),
        started=min((info.started for info in infos if info.started), default=""),
        seconds=sum(info.seconds for info in infos),
        seed=infos[0].seed,
        command="\n".join(dict.fromkeys(info.command for info in infos)),
        host=_joined([info.host for info in infos]),
        packages=_joined([info.packages for info in infos]),
        backend_tools=sorted({name for info in infos for name in info.backend_tools}),
        shortcuts=sorted({name for info in infos for name in info.shortcuts}),
        non_delegating=sorted({flow for info in infos for flow in info.non_delegating}),
        selection=infos[0].selection if len({info.selection for info in infos}) == 1 else "",
        plan={flow: sorted(cases) for flow, cases in sorted(plan.items())},
        deselected=sorted({case for info in infos for case in info.deselected}),
        narrowed_by=sorted({argument for info in infos for argument in info.narrowed_by}),
        warnings=list(dict.fromkeys(warning for info in infos for warning in info.warnings)),
        gaps=list(dict.fromkeys(gap for info in infos for gap in info.gaps)),
        expectations={flow: path for info in infos for flow, path in info.expectations.items()},
    )
    return Run(out, info, [results[key] for key in sorted(results)], missing)


def _check_alike(runs: Sequence[Run]) -> None:
    """Hosts may differ, and a tool that only some flows use may be absent. Nothing else that decides a verdict may."""
    seen: dict[str, tuple[str, Path]] = {}
    for run in runs:
        for name, value in [("seed", str(run.info.seed)), *run.info.packages.items()]:
            other, folder = seen.setdefault(name, (value, run.folder))
            if not are_alike(name, other, value):
                raise ReportError(
                    f"{folder} and {run.folder} do not belong together: {name} is {other} in one and {value} in the "
                    "other. Run them again alike, or compare them with etsuite diff."
                )


def are_alike(package: str, one: str, other: str) -> bool:
    """Whether two parts of one run may have these versions. A machine's image decides Python's patch release."""
    if package == "python":
        return len({tuple(version.split(".")[:2]) for version in f"{one}, {other}".split(", ")}) == 1
    return one == other


def missing_shards(runs: Sequence[Run]) -> list[str]:
    """A sentence for each shard that belongs with these runs and is not among them."""
    families: dict[tuple[str, int], dict[int, Run]] = defaultdict(dict)
    family_of: dict[str, tuple[tuple[str, int], Path]] = {}
    for run in runs:
        # A shard that was killed before it had a plan cannot say where it belongs, so it counts as missing.
        if run.info.shard is None or not (run.info.selection or run.info.plan or run.info.complete):
            continue
        index, shards = run.info.shard
        family = run.info.selection, shards
        if twin := families[family].get(index):
            raise ReportError(f"{twin.folder} and {run.folder} are both shard {index}/{shards}. Give only one.")
        families[family][index] = run
        for flow in run.info.plan:
            other, folder = family_of.setdefault(flow, (family, run.folder))
            if other != family:
                why = "selections of cases" if other[1] == shards else f"splits, in {other[1]} and in {shards}"
                raise ReportError(
                    f"{folder} and {run.folder} do not belong together: they are shards of {flow} from different "
                    f"{why}. Run every shard with the same arguments."
                )
    return [
        f"shard {index}/{shards} of {_flows(held.values())} is missing"
        for (_, shards), held in families.items()
        for index in range(1, shards + 1)
        if index not in held
    ]


def _flows(runs: Iterable[Run]) -> str:
    return some(sorted({flow for run in runs for flow in run.info.plan})) or "the run"


def _joined(mappings: list[dict[str, str]]) -> dict[str, str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: ", ".join(sorted({mapping[key] for mapping in mappings if key in mapping})) for key in keys}
