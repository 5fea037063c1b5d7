"""The time and the memory of `etsuite check` on real models, beside those of plain_check.py. Each gets one core.

python benchmarks/model_cost.py [MODEL...]
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FLOWS = {"distilgpt2": "xnnpack", "whisper": "xnnpack", "resnet18": "xnnpack_static_int8"}


def memory_of(process):
    """Return the bytes of a process and its children. A page that several share counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            total += each.memory_full_info().pss
    return total


def measure(command):
    """Return the seconds, the peak bytes and the output of a command."""
    core = {max(os.sched_getaffinity(0))}
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as output:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(
            command,
            stdout=output,
            stderr=subprocess.DEVNULL,
            env=one_thread,
            preexec_fn=lambda: os.sched_setaffinity(0, core),
        )
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(0.25)
        if process.returncode:
            sys.exit(f"{command} exited with {process.returncode}")
        output.seek(0)
        return time.monotonic() - started, peak, output.read()


def main(names):
    etsuite = Path(sys.executable).with_name("etsuite")
    for name in names or FLOWS:
        flow = FLOWS[name]
        precision = "int8" if "int8" in flow else "float"
        plain_time, plain_memory, _ = measure([sys.executable, HERE / "plain_check.py", name, precision])
        target = f"{HERE / 'hub_models.py'}:{name}"
        our_time, our_memory, printed = measure([etsuite, "check", target, "--flow", flow, "--json"])
        stages = json.loads(printed)[0]["stage_seconds"]
        oracle = stages["reference"] + stages["compare"]
        print(
            f"{name} on {flow}: {our_time:.0f} s / {plain_time:.0f} s = {our_time / plain_time:.2f}x, "
            f"{our_memory / 2**30:.2f} GB / {plain_memory / 2**30:.2f} GB = {our_memory / plain_memory:.2f}x. "
            f"The oracle takes {oracle:.1f} s, and the other stages {sum(stages.values()) - oracle:.1f} s: {stages}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
