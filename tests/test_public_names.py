"""What is public is listed, and the core names no backend."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from etsuite.flow.registry import Registry

ROOT = Path(__file__).parents[1]
BACKENDS = re.compile(
    r"xnnpack|tosa|\bvela|vgf|ethos|corstone|cortex|openvino|nncf|vulkan|webgpu|core ?ml|qualcomm|\barm(\b|_)", re.I
)
IMPORT = re.compile(r"\bfrom (etsuite[\w.]*) import (\([^)]*\)|\w[\w, ]*)")


def names_on_the_api_page():
    """Return the names that start a piece of code in the first column of a table, with any module left off."""
    first_cells = re.findall(r"(?m)^\|([^|]*)\|", (ROOT / "docs/api.md").read_text())
    spans = [span for cell in first_cells for span in re.findall(r"`([^`]+)`", cell)]
    return {span.partition("(")[0].rpartition(".")[2] for span in spans}


def names_that_users_are_shown():
    """Return each module and name that the docs or the examples import from etsuite."""
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]
    found = set()
    for path in files:
        for module, names in IMPORT.findall(path.read_text()):
            found.update((module, name.split()[0]) for name in names.strip("()").split(",") if name.strip())
    assert {("etsuite", "TestFlow"), ("etsuite.cases", "call")} <= found
    return found


def lines_of_the_core():
    files = [path for folder in ("suite", "reports") for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"]
    assert ROOT / "reports/catalogue/causes.py" in files
    return [f"{path.relative_to(ROOT)}: {line.strip()}" for path in files for line in path.read_text().splitlines()]


@pytest.mark.parametrize("package", ["etsuite", "etsuite.cases"])
def test_every_public_name_exists_and_is_on_the_api_page(package):
    module = importlib.import_module(package)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert sorted(set(module.__all__) - names_on_the_api_page()) == []


def test_every_name_that_the_docs_and_examples_import_exists():
    missing = []
    for module, name in sorted(names_that_users_are_shown()):
        try:
            pkgutil.resolve_name(f"{module}.{name}")
        except AttributeError:
            missing.append(f"{module}.{name}")
    assert missing == []


def test_every_name_that_the_docs_and_examples_import_is_on_the_api_page():
    listed = names_on_the_api_page()
    assert sorted(f"{module}.{name}" for module, name in names_that_users_are_shown() if name not in listed) == []


def test_the_suite_and_the_reports_name_no_backend():
    assert list(filter(BACKENDS.search, lines_of_the_core())) == []


def test_the_suite_and_the_reports_name_no_flow():
    """A flow's name can be an ordinary word, as in "portable kernel", so here only a whole string counts."""
    names = [name for flow in Registry().flows.values() for name in (flow.name, *flow.aliases)]
    assert "portable" in names
    any_name = "|".join(map(re.escape, names))
    quoted = re.compile(f"[\"']({any_name})[\"']", re.I)
    assert list(filter(quoted.search, lines_of_the_core())) == []
