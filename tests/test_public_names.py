"""What was released stays, what is public is listed, and the core names no backend."""

import importlib
import re
from pathlib import Path

import pytest

import etsuite
import etsuite.cases

ROOT = Path(__file__).parents[1]
BACKENDS = re.compile(
    r"xnnpack|tosa|\bvela|vgf|ethos|corstone|cortex|openvino|nncf|vulkan|webgpu|core ?ml|qualcomm|\barm(\b|_)", re.I
)


def test_every_released_name_can_still_be_imported_from_its_module():
    modules = [line.split() for line in Path(__file__).with_name("released_names.txt").read_text().splitlines()]
    assert len(modules) > 90
    gone = [f"{module}.{name}" for module, *names in modules for name in names if not _has(module, name)]
    assert gone == []


def _has(module, name):
    return hasattr(importlib.import_module(module), name)


@pytest.mark.parametrize("package", [etsuite, etsuite.cases])
def test_every_public_name_exists_and_is_on_the_api_page(package):
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in package.__all__ if getattr(package, name) is None or f"`{name}" not in page] == []


def test_the_suite_and_the_reports_name_no_backend():
    files = [path for folder in ("suite", "reports") for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"]
    assert len(files) > 100
    lines = [(path, line) for path in files for line in path.read_text().splitlines()]
    assert [f"{path.relative_to(ROOT)}: {line.strip()}" for path, line in lines if BACKENDS.search(line)] == []
