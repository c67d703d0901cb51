"""`fedminimax train`, which is also what runs with no command word."""

from collections.abc import Mapping
from typing import Any

from fedminimax.cli import cdma_flags
from fedminimax.cli.flags import Parser, config_from, is_leader, metavar
from fedminimax.cli.program import COMMANDS
from fedminimax.config import Config, stored
from fedminimax.config.settings import SETTINGS
from fedminimax.distributed.rank import Launch
from fedminimax.errors import flag
from fedminimax.runs.storage.resume import amendments_for
from fedminimax.version import __version__

USAGE = "[COMMAND] [FLAGS]"
EXAMPLES = (
    "fedminimax --algorithm CODASCA",
    "fedminimax --task gan --dataset fashion-mnist --out runs/gan",
    "fedminimax --dataset visits.csv --label ill --client-column hospital",
    "torchrun --nproc_per_node=8 -m fedminimax --dataset mnist --rounds 100",
)
USUAL_SETTINGS = {
    "task": "auc, gan, classify, or another of `list tasks`",
    "algorithm": "one of `fedminimax list algorithms`, or file.py:Class",
    "dataset": "a built-in one, a table, an .npz or a folder of images",
    "model": "one of `fedminimax list models`, or file.py:name",
    "clients": "how many share the data",
    "rounds": "how long to train",
    "primal_lr": "the model's rate; its adversary's is --dual-lr",
    "out": "the run's folder; give it again to resume",
}
ALL_FLAGS = """\
Every flag of training follows, with its default in [brackets]. The recipes for a task, dataset and algorithm
override those; --dry-run shows the result."""


def overview() -> str:
    """The first screen of `--help`, which is all of `-h`."""
    commands = {name: summary for name, (_, summary) in COMMANDS.items()}
    flags = {f"{flag(name)} {metavar(name)}": line for name, line in USUAL_SETTINGS.items()}
    flags["--dry-run"] = "check it all and print the settings, without training"
    paragraphs = (
        "Federated minimax learning: one process, or any number of ranks under torchrun.",
        "\n  ".join(("Examples:", *EXAMPLES)),
        _table("Commands, each with a --help of its own:", commands),
        _table("The flags that most runs need:", flags),
    )
    return "\n\n".join(paragraphs)


def _table(title: str, rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n  ".join((title, *(f"{name:<{width}}  {line}" for name, line in rows.items())))


def parser() -> Parser:
    flags = Parser(USAGE, f"{overview()}\n\n{ALL_FLAGS}", add_help=False)
    flags.epilog = "`fedminimax -h` shows only the commands, some examples and the usual flags."
    flags.add_argument("-h", action="store_true", help="show only the above")
    flags.add_argument("--help", action="help", help="show every flag")
    flags.add_argument("--version", action="version", version=f"fedminimax {__version__}", help="show the version")
    flags.add_argument("--dry-run", action="store_true", help="check the data, model and --out; print the settings")
    flags.add_settings(SETTINGS)
    cdma_flags.add_to(flags)
    return flags


def read(parsed: dict[str, Any]) -> Config:
    return cdma_flags.translated({name: value for name, value in parsed.items() if name != "dry_run"}, config_from)


def run(words: list[str]) -> None:
    parsed = parser().parse(words)
    if "h" in parsed:
        print(f"usage: fedminimax {USAGE}\n\n{overview()}\n\n`fedminimax --help` lists every flag.")
        return
    config = read(parsed)

    import torch

    from fedminimax.training.entry import train
    from fedminimax.utils.meter import warn

    if is_leader():
        for name in cdma_flags.unused(parsed):
            warn(f"--{name} is ignored: the CDMA code does not give it to {config.algorithm}.")
        if cdma_flags.wants_gpu(parsed) and not torch.cuda.is_available():
            warn("--use_gpu is true, but PyTorch sees no GPU. Training on the processor.")
    if parsed.get("dry_run"):
        _dry_run(config)
    else:
        train(config)


def _dry_run(config: Config) -> None:
    from fedminimax.distributed.communicator import SingleProcess
    from fedminimax.distributed.devices import local_device
    from fedminimax.runs.storage.checkpoint_files import newest_state
    from fedminimax.runs.storage.contents import FolderSpec
    from fedminimax.runs.storage.folder import check_out
    from fedminimax.training.build import amended, assemble
    from fedminimax.training.description import describe_run
    from fedminimax.training.launch import earlier_folder, key_for
    from fedminimax.utils.meter import warn

    config = amended(config, amendments_for(config, Launch()))
    folder, key = earlier_folder(config), key_for(config)
    components = assemble(config, SingleProcess(local_device(config.device)), key=key)
    check_out(FolderSpec.of(components.config), components.client_bytes_on_disk())
    if components.server.budget and folder and (saved := newest_state(folder)):
        components.server.budget.keep_noise_of(saved["server"]["budget"], saved["settings"])
    for warning in components.warnings():
        warn(warning)
    # As comments, so that the whole output is a config file.
    for line in describe_run(components.engine, components.partition, 1, components.noise()).splitlines():
        print(f"# {line}")
    print(stored.as_toml(components.stored_settings()), end="")
