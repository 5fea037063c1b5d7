"""The result record, its store, and everything that is computed from stored runs. Never imports torch."""
