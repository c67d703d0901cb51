"""The command words. A command is imported only when it runs."""

import pkgutil
from typing import NamedTuple

from fedminimax.errors import InputError, suggestion


class Command(NamedTuple):
    # The function in this package that takes the words after the command's own.
    target: str
    # Its line in `--help`.
    summary: str

    def run(self, words: list[str]) -> None:
        pkgutil.resolve_name(f"{__package__}.{self.target}")(words)


COMMANDS = {
    "train": Command("train:run", "train a model, or resume its run (the default)"),
    "sweep": Command("experiments:sweep", "train a grid of runs over settings, algorithms and seeds"),
    "report": Command("experiments:report", "plots and tables that compare runs"),
    "list": Command("preparation:list_parts", "the built-in algorithms, tasks, datasets, models and more"),
    "check": Command("preparation:check", "what the data holds and where sites differ, without training"),
    "partition": Command("preparation:partition", "show how the data is dealt to clients, without training"),
    "download": Command("preparation:download", "fetch a dataset or trained weights ahead of time"),
    "sample": Command("inference:sample", "draw images from a finished GAN"),
    "score": Command("inference:score", "FID and its kin between runs, folders or datasets"),
    "predict": Command("inference:predict", "score a file's rows with a trained model"),
    "evaluate": Command("inference:evaluate", "judge a trained model on labelled rows, also by subgroup"),
    "export": Command("inference:export", "save a trained model, with its preprocessing, as ONNX"),
    "invite": Command("sites:invite", "make invitations for real sites, or revoke them"),
    "serve": Command("sites:serve", "coordinate training across the invited sites"),
    "join": Command("sites:join", "take part as one site, with rows that stay here"),
}


def split_command(words: list[str]) -> tuple[str, list[str]]:
    if not words or words[0].startswith("-"):
        return "train", words
    if (command := words[0].lower()) not in COMMANDS:
        hint = suggestion(command, COMMANDS)
        raise InputError(f"unknown command {words[0]!r}.{hint} The commands are: {', '.join(COMMANDS)}.")
    return command, words[1:]
