"""An emulator of the Ethos-U55, U65 and U85 NPUs, for the programs that Vela compiles. docs/ethos-u.md describes it.

    blob -> a decoder (u55 or u85) -> operations -> checks -> npu, which runs them with memory, weights and arithmetic

It knows nothing of torch, ExecuTorch or TOSA. Another NPU needs another decoder, listed in `npu.py`.
"""
