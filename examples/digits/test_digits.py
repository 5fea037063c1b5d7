from pathlib import Path
from runpy import run_path

from etsuite import Case


def build():
    return run_path(str(Path(__file__).with_name("digits.py")))["build"]()


digits = Case("digits", build)
