"""Times the Ethos-U emulator. docs/ethos-u.md gives the figures.

    python benchmarks/emulator.py [smoke | mobilenet]

`smoke` runs the smoke tier on U55, and compares the time in the emulator with the rest of the same run. `mobilenet`
checks MobileNetV2 at 224 x 224 as any model is checked. It then runs the delegate in a process of its own, from its
bytes to its outputs.
"""

import dataclasses
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from etsuite.flows import arm
from etsuite.flows.arm.emulator.blob import read_blob
from etsuite.flows.arm.ethos_u import EmulatedDelegate
from etsuite.flows.arm.runner import ArmRunner

MAX_SHARE, MAX_SECONDS, MAX_BYTES = 0.15, 5.0, 10**9
_BLOB_FILE = "ETSUITE_BENCHMARK_BLOB"


class Timed(ArmRunner):
    """Records the seconds that go on reading, decoding, checking and executing the blobs."""

    def run(self, trial, samples):
        metrics = trial.result.metrics
        metrics["emulator_seconds"] = 0.0

        def timed(method):
            def call(*arguments):
                started = time.perf_counter()
                try:
                    return method(*arguments)
                finally:
                    metrics["emulator_seconds"] += time.perf_counter() - started

            return call

        if path := os.environ.get(_BLOB_FILE):
            (delegate,) = trial.delegates
            Path(path).write_bytes(delegate.processed_bytes)
        methods = {name: timed(getattr(EmulatedDelegate, name)) for name in ("__init__", "__call__")}
        with mock.patch.multiple(EmulatedDelegate, **methods):
            return super().run(trial, samples)


TIMED = dataclasses.replace(next(f for f in arm.FLOWS if f.name == "arm_ethos_u55"), name="timed", runner=Timed())
_ETSUITE = [Path(sys.executable).with_name("etsuite")]
_FLOW = f"--flow={Path(__file__).resolve()}:TIMED"


def smoke(folder):
    options = ["--et-no-rerun", "--et-baseline=none", f"--et-report-dir={folder}/run"]
    subprocess.run([*_ETSUITE, "run", _FLOW, *options], cwd=folder, stdout=subprocess.DEVNULL)
    results = [json.loads(line) for line in Path(folder, "run", "results.jsonl").read_text().splitlines()]
    emulating = sum(result.get("metrics", {}).get("emulator_seconds", 0) for result in results)
    rest = sum(result["seconds"] for result in results) - emulating
    print(
        f"{len(results)} cases: {emulating:.1f} s in the emulator and {rest:.1f} s elsewhere: +{emulating / rest:.1%}"
    )
    return emulating / rest <= MAX_SHARE


def build_mobilenet():
    import torch
    import torchvision

    model = torchvision.models.mobilenet_v2()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # so that one batch sets the statistics, without which the outputs vanish
    images = torch.randn(4, 3, 224, 224)
    with torch.no_grad():
        model.train()(images)
    return model.eval(), (images[:1],)


def mobilenet(folder):
    blob = Path(folder, "blob")
    check = [*_ETSUITE, "check", f"{__file__}:build_mobilenet", _FLOW, "--timeout=1800", "--json"]
    done = subprocess.run(check, env={**os.environ, _BLOB_FILE: str(blob)}, stdout=subprocess.PIPE)
    (result,) = json.loads(done.stdout)
    print(f"MobileNetV2: {result['verdict']}, evidence {result['evidence']}. {result.get('message', '')}")
    return subprocess.run([sys.executable, __file__, "--alone", blob]).returncode == 0


def alone(path):
    import numpy

    from etsuite.flows.arm.emulator.npu import Npu

    started = time.process_time()
    npu = Npu(read_blob(Path(path).read_bytes()))
    inputs = [numpy.random.default_rng(0).bytes(port.size) for port in npu.blob.inputs]
    npu.run(inputs)
    first = time.process_time() - started
    npu.run(inputs)
    second = time.process_time() - started - first
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{len(npu.program.operations)} operations in {first:.1f} s of CPU, loading included, and {peak / 1e9:.2f} GB"
    )
    print(f"A further call takes {second:.1f} s")
    return first < MAX_SECONDS and peak < MAX_BYTES


if __name__ == "__main__":
    if sys.argv[1:2] == ["--alone"]:
        sys.exit(not alone(sys.argv[2]))
    parts = {"smoke": smoke, "mobilenet": mobilenet}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        met = [parts[name](scratch) for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
