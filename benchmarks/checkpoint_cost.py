"""The share of a run's time that goes into checkpoints at their default interval: python -m benchmarks.checkpoint_cost

The run is CODASCA with the paper's GAN and 500 clients, whose state is 31 MB each.
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path

from benchmarks.options import parse
from fedminimax import Config, train

TINY = {"model": "small-gan", "width": 8, "rounds": 2, "score_samples": 20, "charts": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", default="11m", help="one interval and a little more, by default")
    options = parse(parser)

    size = TINY if options.quick else {"dataset": "fashion-mnist", "model": "cdma-gan"}
    config = Config(task="gan", algorithm="CODASCA", time_limit=options.time_limit, **size)
    with tempfile.TemporaryDirectory(dir=".") as out:
        train(config.replace(out=out))
        status = json.loads(Path(out, "status.json").read_text())
        saves = len(list(Path(out).glob("checkpoint/round-*")))
        stored = sum(file.stat().st_size for file in Path(out, "checkpoint").iterdir())
    saving, training = status["seconds"]["checkpoints"], status["seconds"]["training"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{status['round']} rounds in {training:.0f} s; saving took {saving:.1f} s, or {saving / training:.1%} of that"
    )
    print(f"{saves} checkpoints of {stored / 1e9:.1f} GB in all; {peak / 1e9:.2f} GB peak memory")


if __name__ == "__main__":
    main()
