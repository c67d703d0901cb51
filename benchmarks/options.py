"""The flag that every benchmark has."""

import argparse
from typing import Any


def parse(parser: argparse.ArgumentParser, **quick_defaults: Any) -> argparse.Namespace:
    """The command line's options. With --quick, `quick_defaults` replace the parser's own."""
    parser.add_argument(
        "--quick",
        action="store_true",
        help="only check that the benchmark runs: its figures mean nothing, and docs/ is left as it is",
    )
    if parser.parse_args().quick:
        parser.set_defaults(**quick_defaults)
    return parser.parse_args()
