import importlib
import json
import subprocess
import sys

from etsuite.flow.registry import Registry

_LIST = """
import json, sys
from etsuite.flow.registry import Registry
import etsuite.flows.upstream
registry = Registry()
for flow in registry.flows.values():
    flow.missing(), flow.env(), flow.tools()
heavy = {"torch", "executorch", "openvino", "nncf", "coremltools"} & set(sys.modules)
print(json.dumps([list(registry.flows), registry.broken, sorted(heavy)]))
"""


def test_the_built_in_flows_are_listed_without_importing_torch_or_a_backend():
    names, broken, heavy = json.loads(subprocess.check_output([sys.executable, "-c", _LIST]))
    assert (broken, heavy) == ({}, [])
    assert len(names) >= 22


def test_a_file_that_a_conftest_has_imported_gives_the_same_flow(tmp_path, monkeypatch):
    (path := tmp_path / "vendor_flows.py").write_text("import etsuite\nNPU = etsuite.TestFlow('npu', backend='npu')")
    monkeypatch.syspath_prepend(tmp_path)
    hooked = importlib.import_module("vendor_flows").NPU
    assert Registry([hooked]).select([f"{path}:NPU"]) == [hooked]
