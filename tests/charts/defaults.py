"""Writes the copy of values.yaml that the chart's templates can read. Run by `make docs`."""

import json
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "charts/warmpod"
COPY = CHART / "files/defaults.json"


def defaults():
    return yaml.safe_load((CHART / "values.yaml").read_text())


if __name__ == "__main__":
    sections = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in defaults().items())
    COPY.write_text("{\n" + ",\n".join(sections) + "\n}\n")
