"""The settings and the names that they choose between. Importable without torch."""

from fedminimax.config.settings import Config

__all__ = ["Config"]
