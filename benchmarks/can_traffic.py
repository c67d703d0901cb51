"""Synthetic CAN traffic with injected attacks, in the Car-Hacking layout: python -m benchmarks.can_traffic log.csv"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.options import parse

SENDERS = 24
PERIODS = (0.01, 0.01, 0.02, 0.02, 0.05, 0.1)
ATTACKS = ("dos", "fuzzy", "spoofing")
BURST_SECONDS = 0.5
# As in real logs, the attacks stop before the end.
ATTACKED_PART = 0.85
# Seconds between injected frames. The slower bursts put a single frame into a window.
INJECTION_GAPS = (0.002, 0.03)
# Normal traffic also has diagnostic messages, with identifiers and contents of their own.
DIAGNOSTIC_SHARE = 0.003


def traffic(count: int, seed: int = 0) -> pl.DataFrame:
    """`count` frames of one imaginary car. The seed changes the journey and the attacks, not the car."""
    car, rng = np.random.default_rng(2018), np.random.default_rng(seed)
    ids = np.sort(car.choice(np.arange(0x20, 0x600), SENDERS, replace=False))
    periods, lengths = car.choice(PERIODS, SENDERS), car.choice([8, 8, 8, 8, 5, 2], SENDERS)
    constants = car.integers(256, size=(SENDERS, 8)) * (car.random((SENDERS, 8)) < 0.5)
    seconds = count / (1 / periods).sum() + 3 * max(PERIODS)

    def message(sender: int, times: np.ndarray) -> np.ndarray:
        """A slow signal, a counter and a checksum among constant bytes."""
        data = np.tile(constants[sender], (len(times), 1))
        data[:, 0] = 80 + 50 * np.sin(times / 3 + sender) + rng.normal(0, 4, len(times))
        data[:, 6] = np.rint(times / periods[sender]) % 16
        data[:, 7] = data[:, :7].sum(1) % 256
        return data

    parts = []
    for sender, period in enumerate(periods):
        # Clocks drift. In a fixed order of senders, any injected frame would give itself away by breaking it.
        times = rng.uniform(0, period) + rng.normal(period, period / 50, int(seconds / period)).cumsum()
        parts.append(_frames(times, ids[sender], lengths[sender], message(sender, times), "R"))
    times = rng.uniform(0, seconds, int(DIAGNOSTIC_SHARE * count))
    parts.append(
        _frames(times, rng.integers(0x7E0, 0x7F0, len(times)), 8, rng.integers(256, size=(len(times), 8)), "R")
    )

    for burst, start in enumerate(np.arange(0, ATTACKED_PART * seconds, 2 * BURST_SECONDS)):
        gap = np.exp(rng.uniform(*np.log(INJECTION_GAPS)))
        times = start + rng.uniform(0, BURST_SECONDS) + np.arange(0, BURST_SECONDS, gap)
        attack, shape = ATTACKS[burst % len(ATTACKS)], (len(times), 8)
        if attack == "dos":
            parts.append(_frames(times, 0, 8, np.zeros(shape, int), "T"))
        elif attack == "fuzzy":
            parts.append(_frames(times, rng.integers(0x800, size=len(times)), 8, rng.integers(256, size=shape), "T"))
        else:
            # A real sender's message, but for a signal at or above the top of its range.
            victim = rng.choice(np.flatnonzero(periods == min(PERIODS))[:2])
            data = message(victim, times)
            data[:, 0] = rng.integers(130, 256)
            data[:, 7] = data[:, :7].sum(1) % 256
            parts.append(_frames(times, ids[victim], lengths[victim], data, "T"))
    return pl.concat(parts).sort("time").head(count)


def _frames(times: np.ndarray, ids: np.ndarray | int, length: int, data: np.ndarray, flag: str) -> pl.DataFrame:
    columns = {"time": times, "id": np.broadcast_to(ids, len(times)), "length": np.full(len(times), length)}
    data_columns = {f"byte{place}": data[:, place] * (place < length) for place in range(8)}
    return pl.DataFrame(columns | data_columns).with_columns(flag=pl.lit(flag))


def write_log(frames: pl.DataFrame, path: str | Path) -> None:
    def hexadecimal(name: str, digits: int, count: int) -> pl.Expr:
        return pl.col(name).replace_strict({value: f"{value:0{digits}x}" for value in range(count)})

    data = (pl.when(pl.col("length") > place).then(hexadecimal(f"byte{place}", 2, 256)) for place in range(8))
    rest = pl.concat_str(hexadecimal("id", 4, 0x800), "length", *data, "flag", separator=",", ignore_nulls=True)
    lines = frames.select(pl.col("time") + 1_500_000_000, rest)
    lines.write_csv(path, include_header=False, quote_style="never", float_precision=6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parse(parser, frames=60_000)
    write_log(traffic(options.frames, options.seed), options.out)


if __name__ == "__main__":
    main()
