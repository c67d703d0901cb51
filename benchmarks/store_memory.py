"""Peak memory of CODASCA with the paper's GAN and 500 clients, in one process: python -m benchmarks.store_memory"""

import argparse
import resource
import tempfile

from fedminimax import Config, train
from fedminimax.federation.sampling import cohort


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds

    settings = Config(task="gan", dataset="fashion-mnist", model="cdma-gan", algorithm="CODASCA", local_steps=2)
    with tempfile.TemporaryDirectory() as out:
        result = train(settings.replace(rounds=rounds, out=out))
    visited = {client for round in range(rounds) for client in cohort(result.config, round, "train 1")}
    state = len(visited) * sum(parameter.nbytes for parameter in result.model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{len(visited)} clients visited, {state / 1e9:.1f} GB of client state, {peak / 1e9:.2f} GB peak memory")


if __name__ == "__main__":
    main()
