"""What one setting's declaration holds."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from fedminimax.config.conditions import Condition, always
from fedminimax.config.roles import Role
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
    roles: Role
    # The values that a site takes from a study. It must name any other code or weights itself.
    built_in: Container[str] | None


@dataclass(frozen=True)
class Group:
    """A heading of `--help`. Calling it declares a setting under that heading."""

    title: str
    # What holds for the group's settings unless they say otherwise.
    used_by: str = ""
    when: Condition = always
    fixed: bool = True
    # The group's settings have these beside their own.
    roles: Role = Role.NONE

    def __call__(
        self,
        default: Any,
        reader: Reader,
        help: str,
        used_by: str = "",
        *,
        when: Condition | None = None,
        fixed: bool = True,
        roles: Role = Role.NONE,
        built_in: Container[str] | None = None,
    ) -> Any:
        setting = Setting(
            default,
            reader,
            help,
            group=self.title,
            used_by=used_by or self.used_by,
            when=when or self.when,
            fixed=fixed and self.fixed,
            roles=roles | self.roles,
            built_in=built_in,
        )
        return field(default=NOT_GIVEN, metadata={"setting": setting})
