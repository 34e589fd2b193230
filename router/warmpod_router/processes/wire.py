"""What crosses between the scheduler's process and a front end's, besides the messages of `live/link.py`."""

import logging
from dataclasses import dataclass
from typing import Self

from msgspec import Struct

from warmpod_indexer.fleet.copy import PodFacts
from warmpod_indexer.fleet.pod import Change
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.watched_files import Contents
from warmpod_router.live import link
from warmpod_router.settings import RouterSettings

_NUMBER_BITS = 40


def numbers_of(serial: int) -> range:
    """The numbers that a front end may give its requests and legs."""
    return range(serial << _NUMBER_BITS, (serial + 1) << _NUMBER_BITS)


class Asked(Struct, tag=True):
    call: int
    question: link.Question


class Withdrawn(Struct, tag=True):
    call: int


class Answered(Struct, tag=True):
    call: int
    answer: link.Answer


class Refused(Struct, tag=True):
    call: int
    status: int
    message: str
    code: str | None
    param: str | None
    headers: dict[str, str]

    @classmethod
    def of(cls, call: int, error: ApiError) -> Self:
        return cls(call, error.status, error.message, error.code, error.param, error.headers)

    def error(self) -> ApiError:
        return ApiError(self.status, self.message, code=self.code, param=self.param, headers=self.headers)


class Listening(Struct, tag=True):
    """The front end has opened its ports."""


class Ping(Struct, tag=True):
    serial: int
    wants_metrics: bool


class Pong(Struct, tag=True):
    """All that the front end had to tell when the ping came has been sent, and all that it was told is applied."""

    serial: int
    metrics: bytes | None


class Interrupt(Struct, tag=True):
    """Has the front end end its requests with an error, and exit."""


class Pickled(Struct, tag=True):
    """One of the rare messages below, which hold objects of many classes."""

    data: bytes


@dataclass
class Configuration:
    settings: RouterSettings
    files: Contents
    """As the scheduler last applied them. A front end never reads one itself, so all processes agree."""


@dataclass
class Start:
    serial: int
    slot: int
    configuration: Configuration
    pods: list[PodFacts]
    counts_descriptor: int
    token_cache_descriptor: int | None
    log_levels: dict[str, int]
    log_formatter: logging.Formatter | None


@dataclass
class PodUpdate:
    facts: PodFacts
    change: Change | None


ToScheduler = link.Report | Asked | Withdrawn | Listening | Pong
ToFrontEnd = Answered | Refused | Ping | Interrupt | Pickled
