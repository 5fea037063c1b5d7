"""pyproject.toml declares the packages that the source imports, and no others."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGE_OF_MODULE = {
    "PIL": "pillow",
    "_pytest": "pytest",
    "ethosu": "ethos-u-vela",
    "tosa": "tosa-tools",
    "tosa_reference_model": "tosa-tools",
}
IMPORTED_BUT_NOT_DECLARED = {
    "coremltools": "ExecuTorch depends on it, on just the platforms that have it",
}
DECLARED_BUT_NOT_IMPORTED = {
    "expecttest": "torch's OpInfo samples import it",
    "nncf": "ExecuTorch's OpenVINO quantizer imports it",
    "pytest-xdist": "pytest loads it, for -n",
    "ruamel-yaml-clib": "it makes the import of ExecuTorch quicker",
    "scikit-image": "the models read its images",
    "scikit-learn": "the models read its images",
}


def modules_imported_by(source):
    """Yield the modules of import statements, and of `require("name")`, with which models import optional ones."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(level=0):
                yield node.module
            case ast.Call(func=ast.Name("require"), args=[ast.Constant(str(name)), *_]):
                yield name


@pytest.fixture(scope="module")
def pyproject():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="module")
def declared(pyproject):
    lines = list(pyproject["project"]["dependencies"])
    for extra in pyproject["project"]["optional-dependencies"].values():
        lines += extra
    return {canonicalize_name(Requirement(line).name) for line in lines} - {"etsuite"}


@pytest.fixture(scope="module")
def imported(pyproject):
    modules = set()
    for folder in pyproject["tool"]["setuptools"]["package-dir"].values():
        for path in (ROOT / folder).rglob("*.py"):
            modules.update(name.partition(".")[0] for name in modules_imported_by(path.read_text()))
    modules -= {*sys.stdlib_module_names, "etsuite"}
    return {canonicalize_name(PACKAGE_OF_MODULE.get(module, module)) for module in modules}


def test_every_imported_package_is_declared(declared, imported):
    assert imported - declared == set(IMPORTED_BUT_NOT_DECLARED)


def test_every_declared_package_is_used(declared, imported):
    assert declared - imported == set(DECLARED_BUT_NOT_IMPORTED)
