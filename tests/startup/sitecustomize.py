"""Runs first in each Python that the tests start, but for those of test_installation.py, which start as a user's does.

A quarter of a short program's time goes to the garbage collector, which walks through torch's objects again and again
while they are imported, and once more at the end.
"""

import atexit
import gc
import os

gc.set_threshold(50_000)
atexit.register(gc.freeze)

if "STANDIN_GPU_LOG" in os.environ:  # The test that started this program has the stand-in for a GPU.
    from tests.standin.installation import install

    install()

if "TESTS_SEED_SHIFT" in os.environ:  # The tests run under --shift-seeds.
    from seed_shift import shift_seeds

    shift_seeds(int(os.environ["TESTS_SEED_SHIFT"]))
