"""The commands that come before training: `list`, `download`, `check` and `partition`."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import Config, catalog, recipes, settings
from fedminimax.config.catalog import DATASETS, DINOV2, TABULAR, is_hub_name
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.settings import SETTINGS
from fedminimax.config.values import one_of
from fedminimax.errors import InputError, flag
from fedminimax.runs.logging.summary import table
from fedminimax.utils.files import result_file
from fedminimax.utils.outputs import check_apart, check_replaceable, is_signed_png, signed_png
from fedminimax.utils.text import counted, shown, some

if TYPE_CHECKING:
    from fedminimax.data import Dataset, Partition

CHECK = """\
Show what the data holds, without training. A table is checked for sites that differ in units, in
spellings, in blank columns, in numbers that stand for no value or in the direction of the label, and for a
column that gives the label away. The sites are a folder's files, or the values of --client-column."""

CHECK_GROUPS = (settings.data.title, settings.table.title)
CHECK_SETTINGS = [name for name, setting in SETTINGS.items() if setting.group in CHECK_GROUPS and name != "dataset"]
MOST_CLIENTS_LISTED = 50


def list_parts(words: list[str]) -> None:
    catalogs = [catalog.ALGORITHMS, catalog.TASKS, catalog.DATASETS, catalog.ALL_MODELS, catalog.PARTITIONS]
    catalogs += [catalog.AGGREGATORS, catalog.PRE_AGGREGATORS, catalog.ATTACKS]
    sections = {f"{each.kind}s": {entry.name: entry.summary for entry in each.entries} for each in catalogs}
    sections["recipes"] = {recipe.name: recipe.summary for recipe in recipes.all_recipes()}

    flags = Parser("list [KIND]", "The built-in parts, a line each.")
    flags.add_argument("kind", nargs="?", metavar="KIND", help=f"only one of: {', '.join(sections)}")
    kind = flags.parse(words).get("kind")
    for title in [one_of(*sections)(kind)] if kind else sections:
        print(title)
        for name, summary in sections[title].items():
            print(f"  {name:<26} {summary}")


def download(words: list[str]) -> None:
    names = [*DATASETS.names, "inception", "dinov2"]
    flags = Parser("download NAME [--data-dir DIR]", "Fetch files unless they are there already, and check them.")
    flags.add_argument("name", metavar="NAME", help=f"{', '.join(names)}, or timm/NAME")
    flags.add_settings(["data_dir", "cache_dir"])
    parsed = flags.parse(words)
    name = parsed.pop("name")
    if is_hub_name(name := DINOV2 if name == "dinov2" else name):
        from fedminimax.models.hub import fetch

        fetch(name, "config.json")
        print(f"{name} is ready in {fetch(name).parent}.")
        return
    name = name if name in DATASETS else one_of(*names)(name)
    # The folder is named outright, so that a system-wide copy, which other nodes may lack, does not count.
    config = config_from(parsed)
    config = config.replace(data_dir=config.data_dir)
    if name == "inception":
        from fedminimax.metrics.inception import weights_path

        print(f"Inception's weights are ready in {weights_path(config.inception_weights, config.cache_dir)}.")
        return
    config = config.replace(dataset=name)

    from fedminimax.data import read_dataset
    from fedminimax.data.specs import DataSpec

    dataset = read_dataset(DataSpec.of(config))
    place = f"in {dataset.data_dir}" if dataset.data_dir else "and needs no download"
    print(f"{config.dataset} is ready {place}: {len(dataset.train):,} training and {len(dataset.test):,} test rows.")


def check(words: list[str]) -> None:
    flags = Parser("check DATA [FLAGS]", CHECK)
    flags.add_argument("dataset", metavar="DATA", help="a table, a folder of tables, or any other --dataset")
    flags.add_settings([*CHECK_SETTINGS, "task", "validation_share"])
    config = config_from(flags.parse(words))

    from fedminimax.training.build import read_data

    dataset = read_data(config)
    classes = zip(dataset.classes, dataset.class_sizes(), strict=True)
    sizes = some((f"{shown(name)} ({size:,})" for name, size in classes), 12)
    print(dataset.description or f"{counted(len(dataset.train), 'training row')} of {dataset.train.shape}: {sizes}")
    for warning in dataset.warnings:
        print(f"warning: {warning}")
    if kind_of(config.dataset) not in TABULAR or config.image_column:
        print("The data was read. Only a table's columns are checked further.")
        return
    print(f"Found {counted(len(dataset.warnings), 'thing')} to look at." if dataset.warnings else "Found nothing odd.")
    if dataset.train.owners is None:
        print("To compare sites, give a folder with a table for each, or --client-column.")
    elif len(dataset.classes) > 2 and not (config.positive or dataset.multilabel):
        print("To compare the direction of the label too, name its positive values with --positive.")


def partition(words: list[str]) -> None:
    flags = Parser(
        "partition [FLAGS]",
        "Show how the data is dealt to clients. Takes the flags of training.\n"
        "--out is the picture: a .png file, or a folder for partition.png (default: this one).",
    )
    flags.add_settings(SETTINGS)
    config = config_from(flags.parse(words))
    path = _checked_path(config)

    from fedminimax.data.partition import dealing_caveats, settings_of
    from fedminimax.runs.logging.charts import partition_picture
    from fedminimax.training.build import deal_data, read_data
    from fedminimax.training.description import describe_clients
    from fedminimax.utils.meter import warn

    dataset = read_data(config)
    config, partition = deal_data(config, dataset)
    for name in sorted(config.given.difference(settings_of(config.partition))):
        if SETTINGS[name].used_by == "partition":
            warn(f"{flag(name)} is ignored: --partition {config.partition} does not use it.")
    for warning in (*dealing_caveats(config.partition, dataset), *dataset.warnings):
        warn(warning)
    with result_file(path) as file:
        file.write(signed_png(partition_picture(partition, dataset), "partition"))
    print(*dataset.description.splitlines(), describe_clients(config, partition), sep="\n")
    print(f"{_table(partition, dataset)}\nPicture: {path}")


def _checked_path(config: Config) -> Path:
    out = Path(config.out or ".")
    if out.suffix.lower() not in ("", ".png") and not out.is_dir():
        raise InputError(f"--out {out.name}: the picture is a PNG. Name a .png file or a folder.")
    path = out if out.suffix.lower() == ".png" else out / "partition.png"
    check_apart(path, (config.dataset, config.test_data))
    check_replaceable(path, "partition", lambda path: is_signed_png(path, "partition"))
    return path


def _table(partition: "Partition", dataset: "Dataset") -> str:
    clients = partition.spread(MOST_CLIENTS_LISTED)
    counts = partition.class_counts(clients, dataset.train.strata, len(dataset.strata))
    rows = [
        [partition.name(client), int(row.sum()), *(int(count) or "." for count in row)]
        for client, row in zip(clients, counts, strict=True)
    ]
    lines = [table(["client", "rows", *map(shown, dataset.strata)], rows)]
    if len(clients) < len(partition):
        lines.append(f"({len(clients)} of {len(partition):,} clients shown)")
    return "\n".join(lines)
