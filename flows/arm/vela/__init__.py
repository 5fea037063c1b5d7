"""Finds where Vela compiles a TOSA graph wrongly, for `etsuite explain` and `etsuite reduce`.

compiling -> failure (one graph on the emulator) -> shrinking -> comparison (registers and attributes) -> report
`blame` is the way in.
"""
