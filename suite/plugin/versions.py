"""What the run's header says about versions that etsuite was not tested with."""

import importlib.metadata
import warnings

from etsuite import shortcuts
from etsuite.reports.baseline.entries import release

TESTED = {"executorch": ("1.5.1", "1.6.0"), "torch": ("2.14.1", "2.15.0"), "torchao": ("0.18.0",)}


def version_notes(stock: bool, quantized: bool) -> list[str]:
    installed = {name: importlib.metadata.version(name) for name in TESTED}
    untested = [name for name, version in installed.items() if str(release(version)) not in TESTED[name]]
    notes = [
        f"{name} {installed[name]} is untested; etsuite is tested with {' and '.join(TESTED[name])}"
        for name in untested
    ]
    # Asking imports torch, which takes seconds. On a tested version, only a worker asks, and the run's summary tells.
    if not stock and {"torch", "torchao"}.intersection(untested):
        with warnings.catch_warnings(action="ignore"):
            off = shortcuts.unrecognised(quantized)
        notes += [shortcuts.describe_off(off)] if off else []
    return notes
