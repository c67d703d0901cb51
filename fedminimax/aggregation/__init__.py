"""Robust rules and attacks: mathematics on a [replies, values] matrix, of whose n rows at most f are hostile."""
