"""`fedminimax check`: what training would say about the data, without a model or a folder."""

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import settings
from fedminimax.config.data_kinds import TABULAR, kind_of
from fedminimax.utils.text import counted, shown, some

DESCRIPTION = """\
Show what the data holds, without training. A table is checked for sites that differ in units, in
numbers that stand for no value or in the direction of the label, and for a column that gives the
label away. The sites are a folder's files, or the values of --client-column."""

GROUPS = (settings.data.title, settings.table.title)
FLAGS = [name for name, setting in settings.SETTINGS.items() if setting.group in GROUPS and name != "dataset"]


def run(words: list[str]) -> None:
    flags = Parser("check DATA [FLAGS]", DESCRIPTION)
    flags.add_argument("dataset", metavar="DATA", help="a table, a folder of tables, or any other --dataset")
    flags.add_settings([*FLAGS, "task", "validation_share"])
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
