"""Worker processes: backend code runs only in these, so that a crash or a hang costs one case."""
