"""Writes docs/reference/ from the code: python scripts/reference.py"""

import contextlib
import importlib
import inspect
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from unittest import mock

import fedminimax
from fedminimax.cli import cdma_flags
from fedminimax.cli.flags import metavar
from fedminimax.cli.program import COMMANDS, run_command
from fedminimax.config import catalog, recipes
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import flag
from fedminimax.federation.capabilities import Feature
from fedminimax.federation.compatibility import HALF_REPLIES, REAL_SITES, SEVERAL_VECTORS, declared_features

FOLDER = Path(__file__).absolute().parents[1] / "docs/reference"
NOTICE = "<!-- scripts/reference.py writes this page from the code. Change the code, and run that script. -->"
# In the order in which a reader meets them.
PUBLIC_NAMES = ("Config", "train", "Result", "load", "TrainedModel", "Algorithm", "State", "Server", "Clients", "Reply")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def settings_page() -> list[str]:
    groups: dict[str, list[tuple[str, str, str]]] = {}
    for name, setting in SETTINGS.items():
        if Role.NO_FLAG in setting.roles:
            continue
        default = str(setting.default).lower() if isinstance(setting.default, bool) else setting.default
        shown = "" if default in (None, (), {}, "") else f"`{default}`"
        mark = "" if setting.fixed else " †"
        groups.setdefault(setting.group, []).append((f"`{flag(name)} {metavar(name)}`{mark}", shown, setting.help))
    blocks = [
        "# Settings",
        "Each setting is a flag, a key of a config file, and a keyword of `Config`. Names ignore case, and treat `-` "
        "and `_` alike. [Recipes](parts.md#recipes) change some defaults, and `--dry-run` shows the result. "
        "A resumed run may change the settings marked †.",
    ]
    for group, rows in groups.items():
        blocks += [f"## {group}", table(("Flag", "Default", "Meaning"), rows)]
    return blocks


def own_help(command: str) -> str:
    """A command's --help, without the groups that repeat all the settings."""
    with (
        mock.patch.dict(os.environ, COLUMNS="120"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        run_command(command, ["--help"])
    first_group = next(iter(SETTINGS.values())).group
    own, rest, _ = printed.getvalue().partition(f"\n{first_group}:\n")
    return f"```text\n{own.strip()}\n```" + ("\n\nIt also takes the [settings](settings.md)." if rest else "")


def commands_page() -> list[str]:
    blocks = ["# Commands", "Without a command, `fedminimax` trains, and takes the [settings](settings.md) as flags."]
    for command in COMMANDS:
        if command != "train":
            blocks += [f"## {command}", own_help(command)]
    return [
        *blocks,
        "## The CDMA code's flags",
        table(("Theirs", "Ours"), ((f"`--{old}`", f"`{flag(new)}`") for old, new in cdma_flags.RENAMED.items())),
        "`--local_step_size` sets both rates, `--use_gpu` sets `--device`, and `--sort_by` sets `--partition`. "
        "For Catalyst, `--global_step_size` is divided by the local rate. These are accepted and have no effect: "
        f"{', '.join(f'`--{name}`' for name in cdma_flags.WITHOUT_EFFECT)}.",
    ]


def parts_page() -> list[str]:
    blocks = ["# Built-in parts"]
    catalogs = [catalog.ALGORITHMS, catalog.TASKS, catalog.DATASETS, catalog.ALL_MODELS, catalog.PARTITIONS]
    for each in (*catalogs, catalog.AGGREGATORS, catalog.PRE_AGGREGATORS, catalog.ATTACKS, catalog.COMPRESSORS):
        rows = ((f"`{entry.name}`", entry.summary) for entry in each.entries)
        blocks += [f"## {each.kind.capitalize()}s", table(("Name", "What it is"), rows)]
    rows = ((recipe.layer, f"`{recipe.name}`", recipe.summary) for recipe in recipes.all_recipes())
    rule = "Each applies where it fits. They are listed by layer and then from broad to narrow, and the later one wins."
    blocks += ["## Recipes", rule, table(("Layer", "Name", "What it is"), rows)]

    notation = inspect.cleandoc(importlib.import_module("fedminimax.algorithms").__doc__ or "").partition("\n\n")[2]
    blocks += ["## Equations", notation]
    names: dict[str, list[str]] = {}
    for entry in (*catalog.ALGORITHMS.entries, *catalog.TASKS.entries):
        names.setdefault(entry.target.partition(":")[0], []).append(entry.name)
    for module, sharing in names.items():
        blocks += [f"### {', '.join(sharing)}", (importlib.import_module(module).__doc__ or "").strip()]
    return blocks


def as_markdown(docstring: str) -> list[str]:
    """An example becomes a code block, and a section such as "Args:" a list."""
    blocks = []
    for paragraph in docstring.split("\n\n"):
        title, _, entries = paragraph.partition(":\n    ")
        if paragraph.startswith(">>>"):
            blocks.append(f"```pycon\n{paragraph}\n```")
        elif entries:
            items = (line.strip().partition(": ") for line in re.sub(r"\n {8}", " ", entries).splitlines())
            blocks += [f"**{title}**", "\n".join(f"- `{name}`: {text}" for name, _, text in items)]
        else:
            blocks.append(paragraph)
    return blocks


def api_page() -> list[str]:
    blocks = [
        "# The Python API",
        "These names of `fedminimax`, its `__version__`, and the members listed here will keep working in every "
        "release. So will the built-in algorithms and tasks by name, as in `fedminimax.algorithms.CODASCA` and "
        "`fedminimax.tasks.Auc`, with [the methods that a subclass may replace]"
        "(../extending.md#changing-a-built-in-part). "
        "Every other member and every submodule is private, even without an underscore. Your code makes only "
        "`Config`, `State`, `Reply`, `Losses`, `Mean` and `Evaluation` itself.",
        "The examples leave out what training prints, and assume these imports:",
        "```pycon\n>>> from dataclasses import dataclass\n>>> import numpy as np, torch\n"
        ">>> from fedminimax import *\n```",
    ]
    for name in (*PUBLIC_NAMES, *sorted(set(fedminimax.__all__) - {*PUBLIC_NAMES, "__version__"})):
        blocks += [f"## {name}", *as_markdown(inspect.cleandoc(getattr(fedminimax, name).__doc__))]
    return blocks


def combinations_table() -> str:
    """Return what combines with what, as a Markdown table. A feature that combines with all others has no row."""
    features = [REAL_SITES, *declared_features(), HALF_REPLIES, SEVERAL_VECTORS]
    features += [
        Feature(f"`--algorithm {name}`", needs=catalog.ALGORITHMS.load(name).needs) for name in catalog.ALGORITHMS.names
    ]
    features = joined_by_name(features)
    lines = ["| Feature | Works only with | Does not combine with |", "|---|---|---|"]
    for feature in features:
        required = [other.name for other in features if set(other.offers) & set(feature.needs)]
        refused = [other.name for other in features if clashes(feature, other) or clashes(other, feature)]
        if required or refused:
            lines.append(f"| {feature.name} | {'; '.join(required)} | {'; '.join(refused)} |")
    return "\n".join(lines)


def joined_by_name(features: Iterable[Feature]) -> list[Feature]:
    """Return one feature for each name, with all that is declared under that name."""
    joined: dict[str, Feature] = {}
    for feature in features:
        earlier = joined.get(feature.name, Feature(feature.name))
        joined[feature.name] = Feature(
            feature.name,
            needs={**earlier.needs, **feature.needs},
            offers=[*earlier.offers, *feature.offers],
            rules_out=[*earlier.rules_out, *feature.rules_out],
        )
    return list(joined.values())


def clashes(one: Feature, other: Feature) -> bool:
    return any(capability in other.rules_out for capability in one.needs)


def combinations_page() -> list[str]:
    return [
        "# What combines with what",
        "A run that asks for two features that do not combine is refused before it starts, with the reason. "
        "[Privacy](../privacy.md#what-is-refused), [robust rules](../attacks.md) and "
        "[fair training](../algorithms.md#fair-training) also refuse some models and data.",
        combinations_table(),
    ]


def pages() -> dict[Path, str]:
    makers = {
        "settings": settings_page,
        "commands": commands_page,
        "parts": parts_page,
        "api": api_page,
        "combinations": combinations_page,
    }
    return {FOLDER / f"{name}.md": "\n\n".join([NOTICE, *make()]) + "\n" for name, make in makers.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
