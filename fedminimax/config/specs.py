"""The few settings that one component needs, apart from all the others."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from fedminimax.config.settings import Config


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A subclass stands beside its component, and declares fields that are named as the settings are."""

    @classmethod
    def of(cls, config: "Config", **resolved: Any) -> Self:
        """`resolved` are the fields that no setting gives, or that the data has settled. A field may be a spec."""
        for field in fields(cls):
            if field.name in resolved:
                continue
            if isinstance(field.type, type) and issubclass(field.type, Spec):
                resolved[field.name] = field.type.of(config)
            elif hasattr(config, field.name):
                resolved[field.name] = getattr(config, field.name)
        return cls(**resolved)
