"""A pytest plugin for speed.py: notes when each test ends."""

import os
import time


def pytest_runtest_logreport(report):
    if report.when == "call":
        with open(os.environ["STOPWATCH"], "a") as file:
            print(time.time(), file=file)
