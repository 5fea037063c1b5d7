"""Runs generated graphs, and turns their failures into causes."""
