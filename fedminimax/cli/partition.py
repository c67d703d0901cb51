"""`fedminimax partition`: the split that a training command would use, as a table and a picture."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import Config
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError, flag
from fedminimax.runs.storage.resume import status_of
from fedminimax.utils import png
from fedminimax.utils.files import write_atomically
from fedminimax.utils.outputs import check_apart, check_replaceable

if TYPE_CHECKING:
    from fedminimax.data import Dataset, Partition

MOST_CLIENTS_LISTED = 50


def run(words: list[str]) -> None:
    flags = Parser(
        "partition [FLAGS]",
        "Show how the data is dealt to clients. Takes the flags of training.\n"
        "--out is the picture: a .png file, or a folder for partition.png (default: this one).",
    )
    flags.add_settings(SETTINGS)
    config = config_from(flags.parse(words))
    path = _checked_path(config)

    from fedminimax.data import deal
    from fedminimax.data.partition import dealing_caveats, settings_of
    from fedminimax.runs.logging.charts import partition_picture
    from fedminimax.runs.logging.progress import warn
    from fedminimax.training.build import read_data
    from fedminimax.training.description import describe_clients

    dataset = read_data(config)
    config, partition = deal(config, dataset)
    for name in sorted(config.given.difference(settings_of(config.partition))):
        if SETTINGS[name].used_by == "partition":
            warn(f"{flag(name)} is ignored: --partition {config.partition} does not use it.")
    for warning in (*dealing_caveats(config, dataset), *dataset.warnings):
        warn(warning)
    _save(partition_picture(partition, dataset), path)
    print(
        *dataset.description.splitlines(),
        describe_clients(config, partition),
        _table(partition, dataset),
        f"Picture: {path}",
        sep="\n",
    )


def _checked_path(config: Config) -> Path:
    out = Path(config.out or ".")
    if out.suffix.lower() not in ("", ".png") and not out.is_dir():
        raise InputError(f"--out {out.name}: the picture is a PNG. Name a .png file or a folder.")
    path = out if out.suffix.lower() == ".png" else out / "partition.png"
    check_apart(path, (config.dataset, config.test_data))
    check_replaceable(path, "partition", _is_own)
    return path


def _is_own(path: Path) -> bool:
    from fedminimax.runs.storage.contents import CHARTS

    # Earlier releases did not sign it. In a run's folder, an unsigned one is the run's.
    is_earlier = path.name == "partition.png" and png.is_chart(path, CHARTS[path.name]) and not status_of(path.parent)
    return is_earlier or png.is_signed(path, "partition")


def _save(picture: bytes, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, png.signed(picture, "partition"))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None


def _table(partition: "Partition", dataset: "Dataset") -> str:
    clients = partition.spread(MOST_CLIENTS_LISTED)
    counts = partition.class_counts(clients, dataset.train.labels.numpy(), len(dataset.classes))
    rows = [["client", "rows", *dataset.classes]]
    for client, row in zip(clients, counts, strict=True):
        rows.append([partition.name(client), str(row.sum()), *(str(count or ".") for count in row)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if len(clients) < len(partition):
        lines.append(f"({len(clients)} of {len(partition):,} clients shown)")
    return "\n".join(lines)
