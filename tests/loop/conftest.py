import os
import signal
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def etsuite():
    """Starts the real command in a folder, whose packages come before the installed ones."""

    def start(folder, *args, program="etsuite"):
        return subprocess.Popen(
            [Path(sysconfig.get_path("scripts"), program), *args],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(folder), "COLUMNS": "200"},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A shell starts its background jobs with SIGINT ignored, and their children inherit that.
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        )

    return start
