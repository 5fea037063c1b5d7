"""Compiles kept programs for many settings with several versions of Vela, and holds each to its TOSA graph.

vela_programs.py fills the folder. pip installs each version there, beside the installed Vela. It prints what the
installed one gets wrong, and then what only each other one gets wrong. Failures are grouped by the fewest TOSA
operators that show them. A second call tries only what is new.
"""

import argparse
import importlib.metadata
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy
from vela_programs import SECONDS, compiled, programs_in, settings_for

from etsuite.flows.arm import tosa_graph
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.npu import Npu
from etsuite.flows.arm.vela.failure import Bench
from etsuite.flows.arm.vela.shrinking import shrink
from etsuite.reports.results.text import some

RIGHT, NOT_MODELLED, LOST = "right", "not modelled", "the blob lacks an input or an output"
_DTYPES = {"BOOL": "?", "INT8": "i1", "INT16": "<i2", "INT32": "<i4"}


def outcome(program, setting):
    """Return RIGHT, or what is wrong."""
    try:
        blob = compiled(program, setting)
        if blob is None:
            return "Vela gives no program"
        if (len(blob.inputs), len(blob.outputs)) != (len(program.inputs), len(program.outputs)):
            return LOST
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


def fewest_operators(program, setting):
    """Return the kinds of the operators that Vela still gets wrong when the graph is cut down as `explain` cuts it."""
    graph, inputs = tosa_graph.read(program.graph), {}
    for name, data in zip(graph.inputs, program.inputs, strict=True):
        tensor = graph.tensors[name]
        inputs[name] = numpy.frombuffer(data, _DTYPES[tensor.dtype]).reshape(tensor.shape).copy()
    values = tosa_graph.all_values(program.graph, list(inputs.values())) | inputs
    bench = Bench(setting.flags, setting.fast_scratch_size, values, SECONDS)
    whole = bench.try_graph(graph) if graph.is_plain else None
    if not whole:
        return "not cut down"
    smallest, _ = shrink(whole, bench, SECONDS)
    return " ".join(operator.kind for operator in smallest.graph.computing)


def chosen_settings(name, program, options):
    """With --one-setting, the program's name picks one setting of each NPU. It is a hash, so they take turns."""
    by_npu = defaultdict(list)
    for setting in settings_for(program):
        if not options.npu or setting.npu in options.npu:
            by_npu[setting.npu].append(setting)
    if options.one_setting:
        return [settings[int(name, 16) % len(settings)] for settings in by_npu.values()]
    return [setting for settings in by_npu.values() for setting in settings]


def outcomes_file(folder, version):
    return folder / f"outcomes-{version}.json"


def read_outcomes(folder, version):
    path = outcomes_file(folder, version)
    return defaultdict(dict, json.loads(path.read_text()) if path.exists() else {})


def try_all(programs, options, version):
    """Try what this process's Vela has not yet tried. Another Vela leaves out what the installed one gets wrong."""
    outcomes = read_outcomes(options.folder, version)
    installed = read_outcomes(options.folder, options.try_beside) if options.try_beside != version else None
    try:
        for name, program in programs.items():
            operators = {}  # for each NPU, from its first setting that fails
            for setting in chosen_settings(name, program, options):
                if str(setting) in outcomes[name] or (installed and installed[name][str(setting)] != RIGHT):
                    continue
                found = outcome(program, setting)
                if not found.startswith((RIGHT, NOT_MODELLED, LOST)):
                    operators[setting.npu] = operators.get(setting.npu) or fewest_operators(program, setting)
                    found = f"{operators[setting.npu]}: {found}"
                outcomes[name][str(setting)] = found
    finally:
        outcomes_file(options.folder, version).write_text(json.dumps(outcomes))


def try_all_with(version, folder, installed):
    """Run this script again, with that Vela first on its path. The reference model's warnings are not shown."""
    target = folder / f"vela-{version}"
    if version != installed and not target.exists():
        install = ["install", "--quiet", "--no-deps", "--target", target, f"ethos-u-vela=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, *sys.argv[1:], f"--try-beside={installed}"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.DEVNULL, check=True)
    return read_outcomes(folder, version)


def show(title, outcomes, programs):
    """Print the cases of each kind of failure, by NPU."""
    cases = defaultdict(dict)
    for name, by_setting in outcomes.items():
        for setting, found in by_setting.items():
            if found != RIGHT:
                kind = re.sub(r"\b(0x[0-9a-f]+|\d[\d,]*)", "N", found)
                cases[setting[:3], kind].setdefault(programs[name].case, setting)
    print(f"\n{title}, in {sum(map(len, outcomes.values())):,} compilations:")
    for (npu, kind), first_setting in sorted(cases.items()):
        examples = [f"{case} on {setting}" for case, setting in sorted(first_setting.items())]
        print(f"  {npu}, {len(examples)}: {kind}\n      {some(examples, 3)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("versions", nargs="*", metavar="version")
    parser.add_argument("--npu", action="append", choices=["u55", "u65", "u85"], help="only this NPU; repeatable")
    parser.add_argument("--one-setting", action="store_true", help="one setting of each NPU for a program, not all")
    parser.add_argument("--try-beside", help=argparse.SUPPRESS)
    options = parser.parse_args()

    programs, version = programs_in(options.folder), importlib.metadata.version("ethos-u-vela")
    if not programs:
        sys.exit(f"{options.folder} holds no programs. Fill it with vela_programs.py.")
    if options.try_beside:
        try_all(programs, options, version)
        return
    print(f"{len({program.case for program in programs.values()}):,} cases, {len(programs):,} programs")
    show(f"What Vela {version} gets wrong", try_all_with(version, options.folder, version), programs)
    for other in options.versions:
        show(f"What Vela {other} also gets wrong", try_all_with(other, options.folder, version), programs)


if __name__ == "__main__":
    main()
