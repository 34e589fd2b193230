import re
from pathlib import Path

import pytest

from tests.cli.configuration_page import PAGE, up_to_date_page
from warmpod.cli import command_options, load_settings
from warmpod.commands import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_configuration_page_is_in_step_with_the_code():
    assert PAGE.read_text() == up_to_date_page(), "run `make docs`"


def test_its_example_file_is_valid(tmp_path):
    example = tmp_path / "router.yaml"
    example.write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    for command in ("router", "doctor"):
        settings, _ = load_settings(COMMANDS[command], {}, {"WARMPOD_CONFIG": str(example)})
        assert [pod.id for pod in settings.pod] == ["10.0.0.5:8000", "10.0.0.6:8000"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@every_page
def test_commands_use_flags_that_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for command, arguments in re.findall(rf"\bwarmpod ({'|'.join(COMMANDS)}) ([^\n`|#]*)", text):
        known = {"config", "help", *(option.key for option in command_options(COMMANDS[command]))}
        assert set(re.findall(r"(?<!\S)--(?:no-)?([a-z-]+)", arguments)) <= known
