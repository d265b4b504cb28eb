"""Attention over the cache, and the writes that precede it."""
