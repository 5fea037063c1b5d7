"""The stages that take one case through one flow. Apart from `job`, `editing` and `checks`, it runs in a worker."""
