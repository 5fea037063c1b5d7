"""Shortcuts past work that torch and torchao repeat for every case. Nothing else in etsuite patches them.

A shortcut names the functions whose behaviour it depends on. It is installed only if their source is, token for
token, one that it was checked against. `python -m etsuite.shortcuts` prints the fingerprints of the installed ones.
"""

import functools
import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shortcut:
    name: str
    install: Callable[[], None]
    relies_on: tuple[str, ...]  # "module:qualified.name"

    def fingerprint(self) -> str | None:
        """A digest of the code relied on, or None if some of it is gone."""
        return _fingerprint(self.relies_on)


@functools.cache  # installing a shortcut replaces that code
def _fingerprint(names: tuple[str, ...]) -> str | None:
    try:
        source = "".join(inspect.getsource(pkgutil.resolve_name(name)) for name in names)
    except (ImportError, AttributeError, OSError, TypeError):
        return None
    return hashlib.sha256(re.sub(r"(?m)^\s*#.*\n", "", source).encode()).hexdigest()[:12]


# Fingerprints under torch 2.15.0 and 2.14.1, and for most under 2.16.0, all with torchao 0.18.0.
KNOWN: Mapping[str, tuple[str, ...]] = {
    "composite_listing": ("476aab2e205e",),
    "composite_kernels": ("749a7a6f3da0", "352021c03b0f"),
    "decomposition_table": ("92e690822822", "55097d2709d4"),
    "stack_frames": ("7b565cf94c56",),
    "lazy_codegen": ("c0949fb6b0f6",),
    "quantize_shapes": ("bd091e7b6766", "fc120de5a37e", "4f6218993d3e"),
    "empty_rng_state": ("cff61e9d4d59",),
    "quantizer_patterns": ("d08e9a5c7ab0",),
    "qat_patterns": ("38cf0a38a17b",),
    "histogram_search": ("957008bc9273",),
}


def shortcuts(quantized: bool) -> list[Shortcut]:
    from . import codegen, composites, decompositions, observers, patterns, tracing

    quantizing = [*patterns.SHORTCUTS, *observers.SHORTCUTS] if quantized else []
    return [*composites.SHORTCUTS, *decompositions.SHORTCUTS, *codegen.SHORTCUTS, *tracing.SHORTCUTS, *quantizing]


def install(quantized: bool, known: Mapping[str, tuple[str, ...]] = KNOWN) -> list[str]:
    """Install every shortcut whose code is recognised, and return their names."""
    recognised = [s for s in shortcuts(quantized) if s.fingerprint() in known.get(s.name, ())]
    for shortcut in recognised:
        shortcut.install()
    return [shortcut.name for shortcut in recognised]


def unrecognised(quantized: bool) -> list[str]:
    """The names of the shortcuts that `install` would leave off."""
    return [s.name for s in shortcuts(quantized) if s.fingerprint() not in KNOWN.get(s.name, ())]


def describe_off(names: Sequence[str]) -> str:
    return f"Cases take longer: these shortcuts are off, since the code under them has changed: {', '.join(names)}"


def replace_everywhere(original: Callable[..., object], replacement: Callable[..., object]) -> None:
    """Rebind a function in its own module, and in those that have imported it by name."""
    name = original.__name__
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get(name) is original:
            setattr(module, name, replacement)
