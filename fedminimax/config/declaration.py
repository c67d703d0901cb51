"""What one setting's declaration holds."""

from dataclasses import dataclass, field
from typing import Any

from fedminimax.config.conditions import Condition, always
from fedminimax.config.values import Reader
from fedminimax.errors import InputError, flag

NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda _: "..."})()


def read_flag(name: str, reader: Reader, value: Any) -> Any:
    return read_named(flag(name), reader, value)


def read_named(name: str, reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Check the path.") from None


@dataclass(frozen=True)
class Setting:
    default: Any
    reader: Reader
    help: str
    group: str
    # "algorithm", "task" or "partition" for a setting that only some of those use; empty when every run does.
    used_by: str
    # What else it takes for the setting to have an effect.
    when: Condition
    # False for a setting that says where or how long a run goes, not what it computes: a resumed run may change it.
    fixed: bool


@dataclass(frozen=True)
class Group:
    """A heading of `--help`. Calling it declares a setting under that heading."""

    title: str
    # What holds for the group's settings unless they say otherwise.
    used_by: str = ""
    when: Condition = always
    fixed: bool = True

    def __call__(self, default: Any, reader: Reader, help: str, used_by: str = "", **own: Any) -> Any:
        shared: dict[str, Any] = {"when": self.when, "fixed": self.fixed}
        setting = Setting(default, reader, help, self.title, used_by or self.used_by, **shared | own)
        return field(default=NOT_GIVEN, metadata={"setting": setting})
