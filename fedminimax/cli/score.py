"""`fedminimax score`."""

import json

from fedminimax.cli.flags import Parser, config_from

DESCRIPTION = """\
FID, Inception Score, KID, precision and recall of the images A against the reference B.

Each is a GAN's run folder, a folder of images, an .npz file or a dataset's name. A name
stands for its training images; add :train or :test to any dataset to choose a part."""
SETTINGS = (
    "feature_network",
    "inception_weights",
    "score_samples",
    "data_dir",
    "cache_dir",
    "image_size",
    "whole_files",
    "device",
)


def run(words: list[str]) -> None:
    flags = Parser("score A B [FLAGS]", DESCRIPTION)
    flags.add_argument("scored", metavar="A")
    flags.add_argument("reference", metavar="B")
    flags.add_argument("--json", action="store_true", help="print one JSON object")
    flags.add_settings(SETTINGS)
    parsed = flags.parse(words)
    scored, reference, as_json = parsed.pop("scored"), parsed.pop("reference"), parsed.pop("json", False)
    config = config_from(parsed)

    from fedminimax.distributed.connect import connect
    from fedminimax.inference.image_comparison import compare

    communicator = connect(config.device)
    scores = compare(scored, reference, {name: getattr(config, name) for name in config.given}, communicator)
    if not communicator.is_leader:
        return
    if as_json:
        print(json.dumps({**scores.metrics, "class_shares": scores.class_shares, "scored_with": scores.method}))
        return
    for name, value in scores.metrics.items():
        print(f"{name:<16} {value:.5g}")
    if scores.class_shares:
        print(f"{'class shares':<16}", "  ".join(f"{name}: {a:.0%}" for name, (a, _) in scores.class_shares.items()))
    print(f"Scored with: {scores.method}")
