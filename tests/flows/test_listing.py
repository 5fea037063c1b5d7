import json
import subprocess
import sys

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
