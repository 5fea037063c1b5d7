"""Reads and evaluates exported graphs in eager mode."""
