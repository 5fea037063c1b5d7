SMOKE = frozenset()
