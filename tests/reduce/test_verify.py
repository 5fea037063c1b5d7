from etsuite.reduce.verify import _mentions

LOGGED = "REQUIRE() fails AT ewise_binary.cpp:647 operator()(): (x >= 0)"
MESSAGE = f"{LOGGED} (the TOSA reference model rejects the graph)"


def test_a_short_logged_cause_is_recognised_without_the_exception_that_followed_it():
    assert _mentions(f"Warning\n{LOGGED}\nRuntimeError: the TOSA reference model rejects the graph\n", MESSAGE)
    assert not _mentions("\nRuntimeError: the TOSA reference model rejects the graph\n", MESSAGE)
