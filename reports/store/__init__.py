"""Runs on disk: their folders, their older formats, shards joined into one, and results as a DataFrame."""
