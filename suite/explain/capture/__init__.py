"""The worker's side of a watched run: it records the graph after each pass, and evaluates those graphs."""
