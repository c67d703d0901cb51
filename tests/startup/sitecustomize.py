"""Runs first in each Python that the tests start, but for those of test_installation.py, which start as a user's does.

A quarter of a short program's time goes to the garbage collector, which walks through torch's objects again and again
while they are imported, and once more at the end.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
