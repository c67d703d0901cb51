"""Runs side by side: `gathering` finds them, `tables` measures them, `pictures` draws and `writing` saves."""
