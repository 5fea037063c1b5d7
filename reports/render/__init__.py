"""Runs and diffs as text, Markdown, CSV, JSON and HTML."""
