"""The failures that a user can act on. The command line shows them without a traceback."""

import difflib
from collections.abc import Iterable


class ReportedError(Exception):
    # Whether all ranks are known to have raised it, so that the first can speak for them.
    on_every_rank = False


class InputError(ReportedError, ValueError):
    """A setting or file is wrong. The message names the cause and the fix. This is a `ValueError`.

    >>> try:
    ...     Config(rounds=-1)
    ... except InputError as error:
    ...     print(error)
    --rounds: ...
    """


class OneClassError(InputError):
    """The training rows are all positive, all negative, or all have the same number for a label."""


class BusyError(InputError):
    """Another process is writing to the folder."""


class DiskError(InputError):
    """A run's files cannot be written."""


class TooLargeError(InputError):
    """The work does not fit in memory or on disk."""


class DivergedError(ReportedError, ArithmeticError):
    """Training went non-finite, blew up or collapsed. The message says what to change.

    >>> try:
    ...     train(Config(task="saddle", primal_lr=1e9))
    ... except DivergedError:
    ...     print("Lower the rate.")
    Lower the rate.
    """

    on_every_rank = True


class CollapsedError(DivergedError):
    """Training reached its end with a model that has collapsed or blown up."""


class LostRankError(ReportedError, RuntimeError):
    """Another rank died, hangs or cannot be reached."""


class FailedRunError(ReportedError, RuntimeError):
    """One of a sweep's runs crashed."""


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice nearest to `word`, or nothing if none is near."""
    by_key = {choice.lower().strip("-"): choice for choice in choices}
    key = word.lower().strip("-")
    nearest = difflib.get_close_matches(key, by_key, n=1) or [known for known in by_key if key and key in known]
    return f" Did you mean {by_key[nearest[0]]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """One line for an exception raised by a user's own code or file. The sentence around it brings the full stop."""
    first_line = str(error).strip().partition("\n")[0].rstrip(". ")
    return f"{type(error).__name__}: {first_line}"
