"""A small ExecuTorch backend."""
