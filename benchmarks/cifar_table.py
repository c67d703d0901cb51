"""Lists a folder of CIFAR-10's pictures, `train|test/CLASS/*`, in a table such as a hospital has of its scans."""

import argparse
import csv
import os
from pathlib import Path

from benchmarks.options import parse

VEHICLES = ("airplane", "automobile", "ship", "truck")
FLYING = ("airplane", "bird")


def write_table(folder: Path, out: Path, most: int | None = None) -> None:
    """Class c is at site c mod 5, so with 5-9 positive each site has one class of either side."""
    with out.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["path", "class", "vehicle", "flies", "site", "split"])
        for split in ("train", "test"):
            for number, pictures in enumerate(sorted((folder / split).iterdir())):
                multilabel = (int(pictures.name in VEHICLES), int(pictures.name in FLYING))
                for path in sorted(pictures.iterdir())[:most]:
                    table.writerow([os.path.relpath(path, out.parent), number, *multilabel, "ABCDE"[number % 5], split])


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    flags.add_argument("--out", type=Path, default=Path("scans.csv"))
    flags.add_argument("--most", type=int, help="pictures of each class in each split")
    options = parse(flags, most=4)
    write_table(options.folder, options.out, options.most)
