"""The float and the int8 intrusion detector side by side, on synthetic CAN traffic: python -m benchmarks.int8"""

import argparse
import contextlib
import io
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.metrics import f1_score

from benchmarks.can_traffic import traffic, write_log
from benchmarks.options import parse
from fedminimax import Config, train
from fedminimax.inference.trained import load

FRAMES_PER_ROUND = 20_000
WINDOW = 32
BATCH_SIZES = (1, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help=f"the log has {FRAMES_PER_ROUND:,} frames for each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=200, help="of each timing")
    options = parse(parser, rounds=2, repeats=2)

    frames = options.rounds * FRAMES_PER_ROUND
    feed, is_attack = _another_journey(max(BATCH_SIZES) + frames // WINDOW // 5)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_log(traffic(frames), "log.csv")
        files = {name: _exported(quantize, options) for name, quantize in (("float", "none"), ("int8", "int8"))}
    sessions = {name: _session(content) for name, content in files.items()}
    batches = [{name: x[:size] for name, x in feed.items()} for size in BATCH_SIZES]
    times = [_microseconds(sessions, batch, options.repeats) for batch in batches]

    print("| Model | F1 | File, kB |", " | ".join(f"µs a window, {size} at a time" for size in BATCH_SIZES), "|")
    print("|---|---|---|" + "---|" * len(BATCH_SIZES))
    for name, session in sessions.items():
        f1 = f1_score(is_attack, session.run(["score"], feed)[0] > 0)
        speeds = " | ".join(f"{each[name] / size:.1f}" for each, size in zip(times, BATCH_SIZES, strict=True))
        print(f"| {name} | {f1:.2%} | {len(files[name]) / 1000:.1f} | {speeds} |")


def _another_journey(windows: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Raw windows that training has not seen, and which of them are attacks."""
    frames = traffic(windows * WINDOW, seed=1)
    feed = {
        "id": frames["id"].to_numpy().astype(np.int32).reshape(windows, WINDOW),
        "length": frames["length"].to_numpy().astype(np.uint8).reshape(windows, WINDOW),
        "data": frames.select("^byte.$").to_numpy(order="c").astype(np.uint8).reshape(windows, WINDOW, 8),
    }
    return feed, (frames["flag"] == "T").to_numpy().reshape(windows, WINDOW).any(1)


def _exported(quantize: str, options: argparse.Namespace) -> bytes:
    config = Config(
        dataset="log.csv",
        algorithm="FedAvg",
        window=WINDOW,
        quantize=quantize,
        primal_lr=1e-3,
        weighting="samples",
        ema=0,
        rounds=options.rounds,
        seed=options.seed,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        load(train(config).folder).export("model.onnx")
    return Path("model.onnx").read_bytes()


def _session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _microseconds(
    sessions: dict[str, onnxruntime.InferenceSession], feed: dict[str, np.ndarray], repeats: int
) -> dict[str, float]:
    """Each session's fastest pass. They take turns, so that a busy moment slows both."""
    fastest = dict.fromkeys(sessions, math.inf)
    for _ in range(repeats):
        for name, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feed)
            fastest[name] = min(fastest[name], (time.perf_counter() - start) * 1e6)
    return fastest


if __name__ == "__main__":
    main()
