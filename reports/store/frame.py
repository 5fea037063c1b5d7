"""Stored runs as a pandas DataFrame."""

import os
import warnings
from pathlib import Path

import msgspec
import pandas as pd

from etsuite.reports.results.record import Result
from etsuite.reports.store.folder import gc_paused, load_run

_PROPERTIES = ("fails_run", "left_in_float")
# pandas would otherwise choose these by the values, so that a column's dtype would differ from run to run.
_DTYPES = {bool: "bool", int: "int64", int | None: "Int64", float: "float64", float | None: "float64"}


def load_results(*runs: str | os.PathLike[str]) -> pd.DataFrame:
    """Return the results of one or several runs, with a row for each. A run is given by its folder.

    The column `run` holds that folder, as it was given. Then come the fields of `Result`, with `seed` filled in from
    the run; then `fails_run` and `left_in_float`; and then a column `metrics.NAME` for each metric.

    A folder that holds no readable run raises `ReportError`. An incomplete run gives a warning, and its missing cases
    have the verdict `not_run`.
    """
    if not runs:
        raise TypeError("load_results() needs the folder of at least one run")
    for folder in runs:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(
                f"load_results() takes the folders of runs, not a {type(folder).__name__}. "
                "For a list of them, write load_results(*folders)."
            )

    with gc_paused():
        rows = []
        for folder in runs:
            run = load_run(Path(folder))
            for warning in run.warnings:
                warnings.warn(warning, stacklevel=2)
            rows += [_row(result, os.fspath(folder), run.info.seed_of(result)) for result in run.results]
        frame = pd.DataFrame(rows, columns=["run", *Result.__struct_fields__, *_PROPERTIES])

    dtypes = {field.name: _DTYPES[field.type] for field in msgspec.structs.fields(Result) if field.type in _DTYPES}
    frame = frame.astype(dtypes | dict.fromkeys(_PROPERTIES, "bool"))
    metrics = pd.DataFrame(frame.pop("metrics").tolist(), index=frame.index, dtype="float64")
    return frame.join(metrics[sorted(metrics)].add_prefix("metrics."))


def _row(result: Result, folder: str, seed: int) -> dict[str, object]:
    row = msgspec.to_builtins(result)
    row.update(run=folder, seed=seed)
    row.update({name: getattr(result, name) for name in _PROPERTIES})
    return row
