"""Why cases fail: the causes in one run, and the catalogue of known faults."""
