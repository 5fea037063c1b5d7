"""Flows: what one is, how they are found, and the runners that any backend can use. Imports no torch."""
