"""What the delegates of a finished .pte say of themselves, for `etsuite check`."""

import contextlib
from collections.abc import Iterator, Sequence

from etsuite.flow.definition import DelegateFacts
from etsuite.flow.progress import Stop
from etsuite.flows.arm.emulator.blob import Blob, external_keys, is_blob, read_blob
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.ethos_u import compiler_flag
from etsuite.steps.delegate_models import Delegate


def data_keys(delegate: bytes) -> list[str]:
    """Return the names of the blocks that an Ethos-U delegate keeps in a .ptd."""
    with _reading():
        return external_keys(delegate) if is_blob(delegate) else []


def read_delegates(delegates: Sequence[Delegate]) -> DelegateFacts:
    """Return the NPU with the memory that its programs need, or else the TOSA profile."""
    specs = delegates[0].compile_specs
    if not compiler_flag(specs, "accelerator-config"):
        profiles = [name for name in specs.get("tosa_spec", b"").decode().upper().split("+") if name in ("FP", "INT")]
        return DelegateFacts(f"TOSA {'+'.join(sorted(profiles))}")
    with _reading():
        blobs = [read_blob(delegate.processed_bytes, delegate.named_data) for delegate in delegates]
        targets = sorted({str(blob.target) for blob in blobs})
        if len(targets) > 1:
            raise BadBlob(f"its delegates are for different NPUs: {' and '.join(targets)}")
        memory = _memory(blobs, compiler_flag(specs, "memory-mode"))
    target = blobs[0].target
    return DelegateFacts(f"Ethos-{target.npu.upper()}", is_quantized=True, metrics={"macs": target.macs, **memory})


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BadBlob as error:
        raise Stop("invalid", str(error), at_fault="case") from None
    except NotModelled as error:
        raise Stop("lowered", f"the emulator does not model {error}") from None


def _memory(blobs: Sequence[Blob], mode: str) -> dict[str, float]:
    """Delegates run one after another: their weights add up, and they share the room for activations."""
    activations, weights = max(blob.scratch_size for blob in blobs), sum(len(blob.weights) for blob in blobs)
    if mode == "Sram_Only":
        return {"vela_sram_bytes": activations + weights, "vela_flash_bytes": 0}
    if not mode.startswith("Dedicated_Sram"):
        return {"vela_sram_bytes": activations, "vela_flash_bytes": weights}
    sizes: dict[str, float] = {"vela_flash_bytes": weights, "vela_dram_bytes": activations}
    with contextlib.suppress(IllegalProgram, NotModelled):  # only the commands tell how much of the cache they use
        sizes["vela_sram_bytes"] = max(map(_cache_used, blobs))
    return sizes


def _cache_used(blob: Blob) -> int:
    from etsuite.flows.arm.emulator.npu import decode, fast_scratch_used

    return fast_scratch_used(decode(blob))
