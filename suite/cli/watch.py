"""`etsuite watch`: checks the command, and hands its process over to the server that stays."""

import itertools
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from etsuite.cli.common import Flows, registry, with_equals_signs
from etsuite.flow.exits import replace_process
from etsuite.flow.registry import UsageError, require

_OWN_FLAGS = ("--et-changed", "--et-coverage", "--et-report-dir", "--et-resume")
_FLAGS_WITH_VALUES = ("-k", "-m", "-c", "--et-op", "--et-case", "--ignore", "--deselect", "--rootdir", "--junitxml")


def watch(
    context: typer.Context,
    flow: Flows,
    changed: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A run made with --et-coverage. Default: record one first.")
    ] = None,
) -> None:
    """After each save, run the cases that reach what was edited. Takes the selection of `etsuite run`."""
    from etsuite.plugin.run_folder import new_folder
    from etsuite.reach import files
    from etsuite.reach.store import load_parts
    from etsuite.watch import state
    from etsuite.workers.launching import environment

    started, earlier = time.time_ns(), state.take()
    for argument in context.args:
        if (flag := argument.partition("=")[0]) in _OWN_FLAGS:
            raise UsageError(f"etsuite watch sets {flag} itself. It takes a run as --changed RUN.")
    flows = registry().select(flow)
    require(flows)
    flow_env = dict(flows[0].env())
    if any(other.backend != flows[0].backend or other.env() != flow_env for other in flows):
        raise UsageError("etsuite watch keeps one backend warm. Give flows that share their backend and their env.")
    packages = list(dict.fromkeys(package for each in flows for package in files.backend_packages(each)))
    if changed:
        load_parts(changed)  # a wrong folder is refused now, and not after the imports

    arguments, env = with_equals_signs(context.args), environment(flow_env)
    has_own_tests = any(
        os.path.exists(argument.partition("::")[0]) and before not in _FLAGS_WITH_VALUES
        for before, argument in itertools.pairwise(["", *arguments])
    )
    watch = state.Watch(
        progress=earlier.progress if earlier else state.Progress(str(new_folder()), str(changed) if changed else None),
        started=started,
        command=[sys.executable, *sys.orig_argv[1:]],
        replaced_env={name: os.environ.get(name) for name, value in env.items() if os.environ.get(name) != value},
        arguments=[*([] if has_own_tests else ["--et-builtin"]), *(f"--flow={name}" for name in flow), *arguments],
        packages=packages,
        flow_files=[str(path) for module, path in files.Imports().take().items() if files.is_hashed(module, path)],
        flow_env=flow_env,
        stock="--et-stock" in arguments,
        quantized=any(each.quantize for each in flows),
    )
    # A library path and a hash seed are read only as a process starts.
    server = str(Path(state.__file__).with_name("server.py"))
    sys.stdout.flush()
    replace_process(sys.executable, [sys.executable, "-P", server], env | state.save(watch))
