"""Built-in flows, one module per backend. Each registers through the `etsuite.flows` entry point."""
