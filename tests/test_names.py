"""One class name means one thing in the whole project."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("proto", "indexer", "router", "worker", "cli")


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if "stubs" not in path.parts):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(ROOT)))
    assert "PodCache" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
