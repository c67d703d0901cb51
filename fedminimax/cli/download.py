"""`fedminimax download`, for clusters whose nodes are offline."""

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config.catalog import DATASETS


def run(words: list[str]) -> None:
    flags = Parser("download NAME [--data-dir DIR]", "Fetch a dataset, unless it is there already, and check it.")
    flags.add_argument("dataset", metavar="NAME", help=", ".join(DATASETS.names))
    flags.add_settings(["data_dir"])
    parsed = flags.parse(words)
    config = config_from(parsed | {"dataset": DATASETS[parsed["dataset"]].name})
    # Named outright, so that a system-wide copy, which other nodes may lack, does not count.
    config = config_from({"dataset": config.dataset, "data_dir": config.data_dir})

    from fedminimax.data import read_dataset

    dataset = read_dataset(config)
    place = f"in {dataset.data_dir}" if dataset.data_dir else "and needs no download"
    print(f"{config.dataset} is ready {place}: {len(dataset.train):,} training and {len(dataset.test):,} test rows.")
