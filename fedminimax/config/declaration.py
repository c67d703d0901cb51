"""What one setting's declaration holds."""

from dataclasses import dataclass, field
from typing import Any

from fedminimax.config.values import Reader
from fedminimax.errors import InputError

NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda _: "..."})()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_flag(name: str, reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except InputError as error:
        raise InputError(f"{flag(name)}: {error}") from None
    except OSError as error:
        raise InputError(f"{flag(name)}: {error.strerror}. Check the path.") from None


@dataclass(frozen=True)
class Setting:
    default: Any
    reader: Reader
    help: str
    group: str
    # "algorithm", "task" or "partition" for a setting that only some of those use; empty when every run does.
    used_by: str


@dataclass(frozen=True)
class Group:
    """A heading of `--help`. Calling it declares a setting under that heading."""

    title: str

    def __call__(self, default: Any, reader: Reader, help: str, used_by: str = "") -> Any:
        return field(default=NOT_GIVEN, metadata={"setting": Setting(default, reader, help, self.title, used_by)})
