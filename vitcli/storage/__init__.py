"""Files: whether one may be replaced, whether it is still the same, and the cache."""
