"""The run that these tests disturb."""

from pathlib import Path

from tests.support import NETWORKS, reached, wait_until

ROUNDS = 60
FLAGS = [
    *("--dataset", f"{Path(__file__).with_name('rows.py')}:noisy_plane", "--model", f"{NETWORKS}:gated"),
    *f"--algorithm CODASCA --local-steps 2 --rounds {ROUNDS} --eval-every 5 --charts no".split(),
]


def slow_down():
    """Rounds crawl until `speed_up`, so that the run cannot finish before it is disturbed."""
    Path("crawl").touch()


def speed_up():
    Path("crawl").unlink()


def wait_for_round(round, out="run"):
    wait_until(lambda: any(reached(folder, round) for folder in Path().glob(out)))
