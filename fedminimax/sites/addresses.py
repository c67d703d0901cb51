"""HOST:PORT."""

import ipaddress
import re
from typing import Any, NamedTuple

from fedminimax.errors import InputError

USUAL_PORT = 7433


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def read(cls, value: Any, port: int = USUAL_PORT) -> "Address":
        found = re.fullmatch(r"([A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?", str(value).strip(), re.ASCII)
        if not found or found[1].isdigit() or int(found[2] or 0) > 65_535:
            raise InputError(f"expected HOST or HOST:PORT, as in 127.0.0.1:{USUAL_PORT}; got {value!r}.")
        return cls(found[1], int(found[2] or port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"
