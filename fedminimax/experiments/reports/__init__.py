"""Runs side by side: `gathering` finds them, `standings` measures them, and the rest draw and write."""
