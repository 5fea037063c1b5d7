"""Finds out why each operator stayed on the CPU."""
