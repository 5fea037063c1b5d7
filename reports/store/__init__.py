"""Runs on disk: their folders, their older formats, and shards joined into one."""
