"""Globs over case ids and flow names. Only `*` is special, since ids are full of brackets."""

import functools


def is_glob(text: str) -> bool:
    return "*" in text


def matches(glob: str, text: str) -> bool:
    first, *rest = _parts(glob)
    if not rest:
        return glob == text
    *middle, last = rest
    if len(text) < len(first) + len(last) or not text.startswith(first) or not text.endswith(last):
        return False
    position, end = len(first), len(text) - len(last)
    for part in middle:
        position = text.find(part, position, end)
        if position < 0:
            return False
        position += len(part)
    return True


@functools.lru_cache(maxsize=4096)
def _parts(glob: str) -> list[str]:
    return glob.split("*")
