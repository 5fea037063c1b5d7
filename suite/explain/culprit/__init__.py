"""Finds the code that is to blame for a failure, from watched runs and experiments."""
