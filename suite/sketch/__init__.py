"""A model as plain data, which can be run, changed, sent to a worker and printed as Python."""
