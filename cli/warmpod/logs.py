"""How every command writes its log."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from warmpod_proto.runtime.settings import Settings

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_CONTROL_CHARACTERS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}
# At info, these log every request that they make.
_TALKATIVE_LIBRARIES = ("httpx", "httpx2", "httpcore", "httpcore2", "huggingface_hub", "urllib3", "matplotlib")


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "The least severe messages to log."] = "info"
    log_format: Annotated[Literal["text", "json"], "Log lines for people, or one JSON object a line."] = "text"


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        extras = "".join(f" {name}={value}" for name, value in _extras(record).items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {record.message}{extras}"
        # A model's name comes from outside, and must not forge a line or steer a terminal.
        return line.translate(_CONTROL_CHARACTERS)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = _extras(record) | {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logging(settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _TALKATIVE_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
