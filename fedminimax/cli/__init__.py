"""The command line: words in, a `Config` out, and errors made readable."""

from fedminimax.cli.program import main

__all__ = ["main"]
