"""Whether ten times the rounds cost ten times the time: python -m benchmarks.checkpoint_growth

Every round is evaluated and saved. A short run goes first, so that imports count towards neither of the two.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from benchmarks.options import parse
from fedminimax import Config, train

MOST_RATIO = 11


def seconds_of(rounds: int) -> tuple[float, float]:
    """In all, and in saving."""
    with tempfile.TemporaryDirectory(dir=".") as out, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        train(Config(rounds=rounds, eval_every=1, checkpoint_every=1, charts=False, out=out))
        return time.perf_counter() - start, json.loads(Path(out, "status.json").read_text())["seconds"]["checkpoints"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300, help="of the shorter run")
    rounds = parse(parser, rounds=1).rounds

    seconds_of(min(rounds, 10))
    runs = {count: seconds_of(count) for count in (rounds, 10 * rounds)}
    for count, (whole, saving) in runs.items():
        print(f"{count:,} rounds: {whole:.1f} s, of which {saving:.1f} s went into saving")
    print(f"ratio {runs[10 * rounds][0] / runs[rounds][0]:.1f}; the target is at most {MOST_RATIO}")


if __name__ == "__main__":
    main()
