import os
import subprocess
import sysconfig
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
        )

    return start
