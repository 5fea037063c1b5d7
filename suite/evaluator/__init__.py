"""Reads exported graphs, and runs them in eager mode.

`core` has the one evaluator and its hooks, `replay` runs a whole program with it, and `nodes` only reads graphs.
"""
