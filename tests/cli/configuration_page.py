"""Writes the option tables of docs/configuration.md from the settings classes. Run by `make docs`."""

from collections import defaultdict
from pathlib import Path

from warmpod.cli import command_options
from warmpod.commands import COMMANDS

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARKER = "<!-- `make docs` writes everything below from the code. -->\n"


def _row(option):
    usage = option.name.upper() if option.positional else f"{option.flag} {option.metavar}".strip()
    default = "required" if option.required else f"`{option.default_text}`" if option.default_text else ""
    cells = (f"`{usage}`", default, option.description.replace("<", "&lt;"))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _heading(commands):
    if len(commands) == len(COMMANDS):
        return "Every command"
    *others, last = (f"`{command}`" for command in commands)
    return f"{', '.join(others)} and {last}" if others else last


def up_to_date_page():
    """Options that several commands share stand once, under all their names."""
    takers, tables = defaultdict(list), defaultdict(list)
    for name, command in COMMANDS.items():
        for option in command_options(command):
            takers[_row(option)].append(name)
    for row, commands in takers.items():
        tables[tuple(commands)].append(row)
    order = sorted(tables, key=lambda names: (len(names) < len(COMMANDS), [*map(list(COMMANDS).index, names)]))
    head = "| Option | Default | Meaning |\n|---|---|---|\n"
    sections = (f"\n### {_heading(commands)}\n\n{head}{''.join(tables[commands])}" for commands in order)
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(up_to_date_page())
