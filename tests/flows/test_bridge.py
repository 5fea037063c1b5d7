"""The library that lets ExecuTorch's runtime call a Python model of a delegate."""

import ctypes
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from etsuite.steps.bridge import NoBridge, load_bridge

build = load_bridge.__wrapped__  # without the memory of an earlier call


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "etsuite"


def test_builds_at_the_same_time_leave_one_private_library_that_needs_no_compiler(cache, monkeypatch):
    import executorch.runtime  # noqa: F401

    with ThreadPoolExecutor(2) as threads:
        assert all(library.bridge_register for library in threads.map(lambda _: build(), range(2)))
    assert [path.suffix for path in cache.iterdir()] == [".so"]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert isinstance(build(), ctypes.CDLL)
    cache.chmod(0o777)  # now someone else could have put it there
    with pytest.raises(NoBridge, match=r"there is no C\+\+ compiler. To fix: install g\+\+"):
        build()


def test_a_compiler_that_fails_is_named_and_leaves_nothing(cache, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(NoBridge, match="false cannot build the bridge"):
        build()
    assert list(cache.iterdir()) == []
