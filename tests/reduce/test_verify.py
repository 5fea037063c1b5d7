from etsuite.reduce.verify import _mentions

LOGGED = "REQUIRE() fails AT ewise_binary.cpp:647 operator()(): (x >= 0)"
MESSAGE = f"{LOGGED} (the TOSA reference model rejects the graph)"


def test_a_short_logged_cause_is_recognised_without_the_exception_that_followed_it():
    assert _mentions(f"Warning\n{LOGGED}\nRuntimeError: the TOSA reference model rejects the graph\n", MESSAGE)
    assert not _mentions("\nRuntimeError: the TOSA reference model rejects the graph\n", MESSAGE)


def test_a_compiler_is_recognised_by_its_complaint_past_its_command_line():
    output = (
        "RuntimeError: Compiler failed.\nRepro command:\n  cc -i a.tosa\nStderr:\nthe ranks of two operands differ\n"
    )
    assert _mentions(output, "RuntimeError: Compiler failed. the ranks of two operands differ")
    assert not _mentions(output, "RuntimeError: Compiler failed. out of memory")
