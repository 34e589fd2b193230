"""The id that ties a request's log lines, its answer and the engine's own logs together."""

import itertools
import re
import secrets

REQUEST_ID_HEADER = "x-request-id"
_USABLE = re.compile(r"[!-~]{1,128}").fullmatch
_PROCESS = secrets.token_hex(8)
_serials = itertools.count(secrets.randbits(32))


def request_id(given: str | None) -> str:
    """The caller's own id where it is short and printable, or else a new one."""
    return given if given and _USABLE(given) else f"{_PROCESS}{next(_serials):016x}"
