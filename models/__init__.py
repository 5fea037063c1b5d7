"""Model cases."""
