"""What a private run tells its user: the promise, and what it does not cover."""

from collections.abc import Sequence

from fedminimax.config import Config


def caveats(config: Config, statistics: Sequence[str], units: int) -> list[str]:
    """`statistics` are what the run takes from the training rows without noise, and `units` how many it protects."""
    if config.step_epsilon:
        return ["--step-epsilon reproduces an experiment, and gives no privacy guarantee. For one, use --dp."]
    if config.dp == "none":
        return []
    public = ["each client's number of rows", "the names of the labels", *statistics]
    public += ["the validation and test rows", "partition.png", "the log's times and gradient counts"]
    lines = [f"--dp assumes that these are public, and ε does not cover them: {'; '.join(public)}."]
    if config.privacy_seed:
        lines.append("--privacy-seed is stored with the run, and whoever knows it can take the noise off.")
    if config.delta * units >= 1:
        unit = "row" if config.dp == "example" else "client"
        lines.append(f"--delta {config.delta:g} allows a whole {unit} of the {units:,} to leak. Lower it.")
    return lines
