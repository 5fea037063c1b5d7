from etsuite.flows.arm import LOG_PATTERNS
from etsuite.pipeline.root_cause import root_cause

LOG = """\
[VGFBackend.cpp:1280] VGF BF16 shaders are unavailable: Vulkan device does not expose VK_KHR_shader_bfloat16
[VGFBackend.cpp:88] VKML Extensions loaded
[VGFSetup.cpp:1563] Preparing VGF as Vulkan objects
[VGFSetup.cpp:1956] VGF resource 0 has an invalid shape
[method.cpp:130] Init failed for backend VgfBackend: 0x1
"""


def test_what_a_runtime_logs_at_every_start_is_no_cause():
    message = root_cause(RuntimeError("Failed to load method forward, error: 0x1"), LOG, LOG_PATTERNS)
    assert message.startswith("VGFSetup.cpp: VGF resource 0 has an invalid shape")


def test_a_failed_compiler_is_told_by_its_complaint():
    error = RuntimeError("Compiler failed.\nRepro command:\ncc -i a.tosa\nStderr:\nranks differ\nStdout:\nversion 3")
    assert root_cause(error) == "RuntimeError: Compiler failed. ranks differ"
