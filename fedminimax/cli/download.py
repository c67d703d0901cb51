"""`fedminimax download`, for clusters whose nodes are offline."""

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config.catalog import DATASETS, is_hub_name
from fedminimax.config.values import one_of


def run(words: list[str]) -> None:
    names = [*DATASETS.names, "inception"]
    flags = Parser("download NAME [--data-dir DIR]", "Fetch files unless they are there already, and check them.")
    flags.add_argument("name", metavar="NAME", help=f"{', '.join(names)}, or timm/NAME")
    flags.add_settings(["data_dir", "cache_dir"])
    parsed = flags.parse(words)
    name = parsed.pop("name")
    if is_hub_name(name):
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

        print(f"Inception's weights are ready in {weights_path(config)}.")
        return
    config = config.replace(dataset=name)

    from fedminimax.data import read_dataset

    dataset = read_dataset(config)
    place = f"in {dataset.data_dir}" if dataset.data_dir else "and needs no download"
    print(f"{config.dataset} is ready {place}: {len(dataset.train):,} training and {len(dataset.test):,} test rows.")
