import os

import pytest

from etsuite.cases.case import Case
from etsuite.cases.given import given_subject
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import Job
from etsuite.workers.pool import Pool, Settings

# With it, all the pytest runs that tests start would share one cache, and overwrite each other's last failures.
os.environ.pop("TOX_ENV_DIR", None)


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


def pytest_pycollect_makeitem(collector):
    # A worker cannot import the test files, so their classes and functions travel by value.
    import cloudpickle

    if isinstance(collector, pytest.Module):
        cloudpickle.register_pickle_by_value(collector.obj)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no xdist worker ends alone with one. It takes --no-loadscope-reorder."""
    order = {"reduce": 0, "plugin": 1, "loop": 2, "reports": 4}
    items.sort(key=lambda item: order.get(item.path.parent.name, 3))
