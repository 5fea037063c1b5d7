"""Generated networks. Each is an ordinary case, whose id says all that is needed to make it again."""
