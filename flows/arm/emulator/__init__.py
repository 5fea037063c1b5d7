"""An emulator of the Ethos-U55 and U65 NPUs, for the programs that Vela compiles. docs/ethos-u.md describes it.

    blob -> u55 (the decoder) -> operations -> checks -> npu, which executes them with memory, weights and arithmetic

It knows nothing of torch, ExecuTorch or TOSA. Another NPU needs another decoder, listed in `npu.py`.
"""
