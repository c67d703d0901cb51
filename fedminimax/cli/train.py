"""`fedminimax train`, which is also what runs with no command word."""

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import Config, stored
from fedminimax.config.settings import SETTINGS
from fedminimax.version import __version__

DESCRIPTION = """\
Federated minimax learning. Start it under torchrun for several ranks.

commands:
  train       train a model (the default)
  list        the algorithms, tasks, datasets, models, partitions and recipes
  partition   show how the data is dealt to clients, without training
  download    fetch a dataset ahead of time

Defaults are in [brackets]. The recipes for a task, dataset and algorithm override
them; --dry-run shows the result."""


def parser() -> Parser:
    flags = Parser("[COMMAND] [FLAGS]", DESCRIPTION)
    flags.add_argument("--version", action="version", version=f"fedminimax {__version__}")
    flags.add_argument("--dry-run", action="store_true", help="check everything, print the settings, and stop")
    flags.add_settings(SETTINGS)
    return flags


def only_prints(words: list[str]) -> bool:
    return any(word.replace("_", "-") in ("-h", "--help", "--version", "--dry-run") for word in words)


def read(words: list[str]) -> tuple[Config, bool]:
    """The settings, and whether this is a dry run."""
    parsed = parser().parse(words)
    dry_run = parsed.pop("dry_run", False)
    return config_from(parsed), dry_run


def run(words: list[str]) -> None:
    config, dry_run = read(words)
    if dry_run:
        _dry_run(config)
    else:
        from fedminimax.trainer import train

        train(config)


def _dry_run(config: Config) -> None:
    from fedminimax.assembly import assemble
    from fedminimax.communication import SingleProcess
    from fedminimax.communication.connect import local_placement
    from fedminimax.runs.plan import describe_run
    from fedminimax.runs.progress import warn

    parts = assemble(config, SingleProcess(local_placement(config.device)[0]))
    for warning in parts.warnings():
        warn(warning)
    # As comments, so that the whole output is a config file.
    for line in describe_run(parts.engine, parts.partition, ranks=1).splitlines():
        print(f"# {line}")
    print(stored.as_toml(parts.stored_settings()), end="")
