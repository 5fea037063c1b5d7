"""One result: its record, how two verdicts compare, and how it reads."""
