"""What all tests share, and the choice of those that `--quick` runs.

A test is quick unless it takes one of `SLOW_FIXTURES`, is marked `slow`, or lies in one of `SLOW_PLACES`. Under
`--quick`, a test that starts a backend all the same fails, and is told to take the mark. A test that is marked `long`
runs only under `--long`.
"""

import os
from pathlib import Path

import pytest

from etsuite.cases.case import Case
from etsuite.cases.given import given_subject
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import Job
from etsuite.workers.pool import Pool, Settings

# With it, all the pytest runs that tests start would share one cache, and overwrite each other's last failures.
os.environ.pop("TOX_ENV_DIR", None)

# These start workers, real commands or a browser. A fixture that uses one of them counts too.
SLOW_FIXTURES = {"pool", "folder", "shared_folder", "etsuite", "browser"}
# Nearly all the tests here need a backend or an optional package, so these are not even imported.
SLOW_PLACES = {
    "explain",
    "flows",
    "models",
    "core/test_workers.py",
    "corpus/test_opinfo.py",
    "reduce/test_end_to_end.py",
    "reduce/test_scripts.py",
}


@pytest.fixture(scope="session")
def registry():
    return Registry()


@pytest.fixture(scope="session")
def pool(registry):
    pool = Pool(list(registry.flows.values()), Settings(rerun=False))
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def run_case(pool, registry):
    """Runs `build`, which returns (module, inputs[, dynamic_shapes]) or a Subject, in a warm worker."""

    def run(flow, build, id="case", ops=(), **fields):
        def subject():
            built = build()
            return given_subject(*built) if isinstance(built, tuple) else built

        flow = registry.select([flow])[0] if isinstance(flow, str) else flow
        return pool.run(Job(Case(id, subject, ops=ops), flow, **fields))

    return run


@pytest.fixture(scope="session", autouse=True)
def _no_backend_when_quick(pytestconfig):
    def refuse(*args, **kwargs):
        pytest.fail("this test starts a backend, so --quick must leave it out. To fix: add @pytest.mark.slow")

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick", False):
            patch.setattr(Pool, "supervisor", refuse)
        yield


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="of etsuite's own tests, only those that need no backend")
    parser.addoption("--long", action="store_true", help="of etsuite's own tests, also those that CI has no time for")


def pytest_ignore_collect(collection_path, config):
    is_slow = any(collection_path == Path(__file__).parent / place for place in SLOW_PLACES)
    return True if is_slow and config.getoption("quick", False) else None


def pytest_pycollect_makeitem(collector):
    # A worker cannot import the test files, so their classes and functions travel by value.
    import cloudpickle

    if isinstance(collector, pytest.Module):
        cloudpickle.register_pickle_by_value(collector.obj)


def _is_slow(item):
    return bool(item.get_closest_marker("slow")) or not SLOW_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))


def _is_left_out(item, config):
    if item.get_closest_marker("long") and not config.getoption("long", False):
        return True
    return config.getoption("quick", False) and _is_slow(item)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if _is_left_out(item, config)])
    items[:] = [item for item in items if not _is_left_out(item, config)]
    # The slowest files go first, so that no xdist worker ends alone with one. It takes --no-loadscope-reorder.
    order = {"reduce": 0, "plugin": 1, "loop": 2, "reports": 4}
    items.sort(key=lambda item: order.get(item.path.parent.name, 3))
