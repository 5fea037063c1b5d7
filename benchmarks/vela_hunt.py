"""Compiles kept programs for many settings with several versions of Vela, and holds each to its TOSA graph.

    python benchmarks/vela_hunt.py FOLDER [VERSION...]

vela_programs.py fills FOLDER. pip installs each VERSION there, beside the installed Vela. It prints what the installed
one gets wrong, and then what only each other one gets wrong. A second call tries only new programs.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy
from vela_programs import compiled, programs_in, settings_for

from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.npu import Npu
from etsuite.reports.results.text import some

RIGHT, NOT_MODELLED = "right", "not modelled"


def outcome(program, setting):
    """Return RIGHT, or what is wrong."""
    try:
        blob = compiled(program, setting)
        if blob is None:
            return "Vela gives no program"
        if (len(blob.inputs), len(blob.outputs)) != (len(program.inputs), len(program.outputs)):
            return "the blob lacks an input or an output"
        outputs = Npu(blob, setting.fast_scratch_size).run(program.inputs)
    except NotModelled as error:
        return f"{NOT_MODELLED}: {error}"
    except (BadBlob, IllegalProgram) as error:
        return str(error)
    for data, expected in zip(outputs, program.outputs, strict=True):
        if len(data) != expected.nbytes:
            return "an output has another size"
        got = numpy.frombuffer(data, numpy.uint8 if expected.dtype == bool else expected.dtype)
        if largest := numpy.abs(got.astype(numpy.int64) - expected.ravel()).max(initial=0):
            return "wrong values" if largest > 1 else "values off by one"
    return RIGHT


def try_all(folder):
    """Try what this process's Vela has not yet tried, and return all its outcomes."""
    path = folder / f"outcomes-{importlib.metadata.version('ethos-u-vela')}.json"
    outcomes = json.loads(path.read_text()) if path.exists() else {}
    try:
        for name, program in programs_in(folder).items():
            if name not in outcomes:
                outcomes[name] = {str(setting): outcome(program, setting) for setting in settings_for(program)}
    finally:
        path.write_text(json.dumps(outcomes))
    return outcomes


def try_all_with(version, folder):
    target = folder / f"vela-{version}"
    if not target.exists():
        install = ["install", "--quiet", "--no-deps", "--target", target, f"ethos-u-vela=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.DEVNULL, check=True)
    return json.loads((folder / f"outcomes-{version}.json").read_text())


def show(title, outcomes, programs, but_right_in=None):
    """Print the cases of each kind of failure, by NPU."""
    cases = defaultdict(dict)
    for name, by_setting in outcomes.items():
        for setting, found in by_setting.items():
            if found != RIGHT and (not but_right_in or but_right_in[name][setting] == RIGHT):
                kind = re.sub(r"0x[0-9a-f]+|\d[\d,]*", "N", found)
                cases[setting[:3], kind].setdefault(programs[name].case, setting)
    print(f"\n{title}")
    for (npu, kind), first_setting in sorted(cases.items()):
        examples = [f"{case} on {setting}" for case, setting in sorted(first_setting.items())]
        print(f"  {npu}, {len(examples)}: {kind}\n      {some(examples, 3)}")


def main(folder, *versions):
    folder = Path(folder).absolute()
    programs, installed = programs_in(folder), try_all(folder)
    cases = {program.case for program in programs.values()}
    print(f"{len(cases):,} cases, {len(programs):,} programs, {sum(map(len, installed.values())):,} compilations each")
    show("The installed Vela gets wrong:", installed, programs)
    for version in versions:
        show(f"Vela {version} also gets wrong:", try_all_with(version, folder), programs, but_right_in=installed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
