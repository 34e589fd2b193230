"""Network addresses as users type them: `HOST:PORT` and `tcp://HOST:PORT`."""

import re
from dataclasses import dataclass, replace
from typing import Self

_HOST_PORT = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.*-]+)):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True, slots=True)
class Address:
    """`HOST:PORT`, with an IPv6 host in brackets."""

    host: str
    port: int

    METAVAR = "HOST:PORT"
    SEPARATOR = r"[\s,]+"

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _HOST_PORT.fullmatch(text)
        if match is None or int(match["port"]) > 65535:
            raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000, not {text!r}")
        return cls(match["v6"] or match["name"], int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A ZMQ endpoint, `tcp://HOST:PORT`."""

    address: Address

    METAVAR = "tcp://HOST:PORT"
    SEPARATOR = Address.SEPARATOR

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.lower().startswith("tcp://"):
            try:
                return cls(Address.parse(text.partition("://")[2]))
            except ValueError:
                pass
        raise ValueError(f"expected tcp://HOST:PORT, such as tcp://127.0.0.1:5557, not {text!r}")

    def for_rank(self, rank: int) -> Self:
        """Engines give data-parallel rank r the port + r."""
        return replace(self, address=Address(self.address.host, self.address.port + rank))

    def __str__(self) -> str:
        return f"tcp://{self.address}"
