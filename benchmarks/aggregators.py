"""Our aggregators beside ByzFL's, on 100 synthetic updates of a million numbers: python -m benchmarks.aggregators"""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.byzfl_peer import Rule, byzfl, pairs
from benchmarks.options import parse
from benchmarks.runs import table
from fedminimax.federation.aggregators import rules


def seconds(rule: Rule, rows: torch.Tensor) -> float:
    rows = rows.clone()  # Some of ByzFL's rules change their input.
    start = time.perf_counter()
    rule(rows)
    return time.perf_counter() - start


def lines(names: list[str], size: int, repeats: int) -> Iterator[list[str]]:
    updates = torch.randn(100, size, generator=torch.Generator().manual_seed(0))
    # ByzFL stops after its usual three Weiszfeld iterations, and ours converge.
    contenders = pairs(f=20, weiszfeld_iterations=3) | {"mda": pairs(f=5, weiszfeld_iterations=3)["mda"]}
    buckets = partial(rules.bucketing, size=2, rng=np.random.default_rng(0))
    contenders["bucketing"] = (buckets, byzfl("aggregators").Bucketing(2))
    for name in names or contenders:
        # At full size, ByzFL's nnm asks for 32 GB.
        rows = {"mda": updates[:11], "nnm": updates[:, : size // 10]}.get(name, updates)
        times = [[seconds(rule, rows) for rule in contenders[name]] for _ in range(repeats)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        yield [f"`{name}`", f"{1000 * ours:,.0f}", f"{1000 * theirs:,.0f}", f"{theirs / ours:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these rules")
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parse(parser, size=100, repeats=1)
    table(["Rule", "fedminimax, ms", "ByzFL, ms", "Times as fast"], lines(options.names, options.size, options.repeats))


if __name__ == "__main__":
    main()
