"""`fedminimax sample`."""

from pathlib import Path

from fedminimax.cli.flags import Parser, config_from
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.utils.outputs import check_apart
from fedminimax.utils.text import counted

DESCRIPTION = "Draw images from a finished GAN. A conditional one goes through its classes in turn."


def run(words: list[str]) -> None:
    flags = Parser("sample RUN [--count N] [--out PATH]", DESCRIPTION)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("--count", default=100, metavar="N", help="how many images [100]")
    flags.add_argument(
        "--out", default="samples.png", metavar="PATH", help="a .png grid, an .npz file, or a folder [samples.png]"
    )
    flags.add_settings(["seed", "device"])
    parsed = flags.parse(words)
    folder, out = Path(parsed.pop("run")), Path(read_flag("out", values.path, parsed.pop("out")))
    count = read_flag("count", values.whole(1, 1_000_000), parsed.pop("count"))
    config = config_from(parsed)

    from fedminimax.distributed.devices import local_device
    from fedminimax.inference.samples import write_samples
    from fedminimax.runs.storage.saved import open_gan

    gan = open_gan(folder, local_device(config.device))
    check_apart(out, [gan.settings.get("dataset")])
    write_samples(gan.sampler, count, config.seed, out)
    print(f"Wrote {counted(count, 'image')} to {out}")
