"""VGF programs run on Arm's emulation layers over Mesa's software Vulkan driver, lavapipe."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import Requirement, needs_module
from etsuite.flow.runners import HostRuntime
from etsuite.flows._common import install_extra
from etsuite.reports.results.record import Evidence

if TYPE_CHECKING:
    from etsuite.flow.progress import Progress

BACKEND = "VgfBackend"
# Debian 12's own lavapipe is too old to create a device.
_PREFIX = Path(os.environ.get("ETSUITE_VULKAN_PREFIX") or Path(sys.prefix, "vulkan"))
INSTALL = f"micromamba create -y -p {_PREFIX} -c conda-forge 'mesa-lavapipe>=26' libvulkan-loader"


def _driver() -> Path | None:
    return next(_PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"), None)


def environment() -> dict[str, str]:
    """The library path is read when a process starts, so this is set on the worker from outside."""
    layers, driver = importlib.util.find_spec("emulation_layer"), _driver()
    if not driver or not layers or not layers.submodule_search_locations:
        return {}
    deploy = Path(layers.submodule_search_locations[0], "deploy")
    libraries = [str(deploy / "lib"), str(_PREFIX / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "VK_LAYER_PATH": str(deploy / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
        "VK_DRIVER_FILES": str(driver),
        # Mesa keeps device memory in unlinked files here, and crashes if the folder is missing. With the variable
        # unset it makes a folder, and of two workers that do so at once, one crashes.
        "XDG_RUNTIME_DIR": tempfile.gettempdir(),
    }


def tools() -> dict[str, str]:
    """conda keeps a record of each package, named NAME-VERSION-BUILD.json."""
    records = [path.stem.rsplit("-", 2) for path in _PREFIX.glob("conda-meta/*.json")]
    return {name: version for name, version, _ in records if name in ("mesa-lavapipe", "libvulkan-loader")}


@dataclass(frozen=True)
class SoftwareVulkan(HostRuntime):
    evidence: Evidence = "emulator"
    name = "software Vulkan"

    def unavailable(self, trial: Progress) -> str | None:
        return super().unavailable(trial) if _driver() else "software Vulkan is not installed; see `etsuite flows`"

    def run(self, trial: Progress, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        if "VK_INSTANCE_LAYERS" not in os.environ:
            _load_libraries()
        return super().run(trial, samples)

    step = staticmethod(HostRuntime.step)


def _load_libraries() -> None:
    """For a worker that started without `environment`. A library that is loaded already needs no search path."""
    variables = environment()
    layers, prefix = variables.pop("LD_LIBRARY_PATH").split(os.pathsep)[:2]
    os.environ.update(variables)
    for path in (Path(prefix, "libvulkan.so.1"), *sorted(Path(layers).glob("libVkLayer_*.so"))):
        ctypes.CDLL(str(path))


REQUIREMENTS = [
    needs_module("model_converter", install_extra("vgf")),
    needs_module("emulation_layer", install_extra("vgf")),
    Requirement("software Vulkan", INSTALL, lambda: _driver() is not None, to_run_only=True),
]
