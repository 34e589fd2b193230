"""Reads a server's options again, and tells those that reload from those that need a restart."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from warmpod.options import options_of
from warmpod_proto.runtime.reloader import NewSettings
from warmpod_proto.runtime.security import read_file


def settings_reader(load: Callable[[], Sequence[Any]]) -> Callable[[], NewSettings[Any]]:
    """`load` gives the command's own settings, and then the other groups."""
    started_with = load()
    fixed_at_start = _fixed_values(started_with)

    def read() -> NewSettings[Any]:
        groups = load()
        fixed, own = _fixed_values(groups), groups[0]
        reloaded = {each.name: getattr(own, each.name) for each in options_of(type(own)) if "reloads" in each.markers}
        changed = [flag for flag, value in fixed.items() if value != fixed_at_start[flag]]
        return NewSettings(dataclasses.replace(started_with[0], **reloaded), changed)

    return read


def _fixed_values(groups: Sequence[Any]) -> dict[str, object]:
    values: dict[str, object] = {}
    for settings in groups:
        for option in options_of(type(settings)):
            if "reloads" not in option.markers:
                value = getattr(settings, option.name)
                is_read_once = value and "read once" in option.markers
                values[option.flag] = (value, read_file(value, option.flag)) if is_read_once else value
    return values
