"""From a case to the cause of its result: the guilty pass, the costly layers, and what stayed on the CPU."""
