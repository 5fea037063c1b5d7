"""Shrinks a failing case to a few operators, and writes a script that shows the failure."""
