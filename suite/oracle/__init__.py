"""Decides whether a backend's numbers are right. docs/oracle.md gives the rules and their reasons."""
