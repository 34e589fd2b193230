"""Logging for faults that can repeat thousands of times a second."""

import logging
import time


class ThrottledLog:
    """Logs each message template at most once an interval, and says how many it held back."""

    def __init__(self, name: str, interval: float = 10.0) -> None:
        self._logger = logging.getLogger(name)
        self._interval = interval
        # Templates are literals in the source, which bounds this table.
        self._last: dict[str, tuple[float, int]] = {}

    def warning(self, template: str, *args: object, **extra: object) -> None:
        """`extra` becomes fields of the line, such as `request_id`."""
        now = time.monotonic()
        logged_at, held_back = self._last.get(template, (-float("inf"), 0))
        if now - logged_at < self._interval:
            self._last[template] = (logged_at, held_back + 1)
            return
        self._last[template] = (now, 0)
        self._logger.warning(template + (f" (and {held_back} more like it)" if held_back else ""), *args, extra=extra)
