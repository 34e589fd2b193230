"""The base of every command's settings.

A field is written `name: Annotated[type, "Help."] = default`, and becomes the flag `--name`, the YAML key `name` and
the variable `WARMPOD_NAME`. After the help may come the markers "positive" (0 is refused), "positional",
"stdin" (a lone `-` is its value), "reloads" (a change in `--config` is applied while serving), and "read once" (a
change in the file that it names needs a restart).
"""

from dataclasses import dataclass

SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        """Groups of settings check their own fields here, raise `UsageError`, and call `super()`."""
