import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_target_makes_the_venv_before_it_uses_it(tmp_path):
    rules = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))
    targets = " ".join(re.findall(r"^\.PHONY: (.*)", rules, re.MULTILINE)).split()
    venv = tmp_path / "venv"
    for target in set(targets) - {"bench"}:  # A dry run still runs its sub-make, whose targets are all here.
        command = ["make", "--dry-run", "--always-make", f"VENV={venv}", target]
        steps = subprocess.check_output(command, cwd=ROOT, text=True)
        assert f"{venv}/bin/" not in steps.partition(f"-m venv {venv}")[0], target
        assert not re.search(r"bin/pytest|grpc_tools|import torch", steps.partition(".[dev,")[0]), target


def test_without_micromamba_the_other_tests_still_run():
    command = ["make", "--dry-run", "--always-make", "MICROMAMBA=", "test"]
    steps = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "bin/pytest" in steps
    assert "micromamba" not in steps
