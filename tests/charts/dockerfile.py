"""Runs a Dockerfile's steps without Docker, in a folder that stands for the image's root."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.kubernetes import ROOT

# The base images bring Python, and the one that builds has a compiler. This machine's own stand in for them.
_BASE_PATH = os.pathsep.join([sys.base_prefix + "/bin", os.defpath])
# Halves the time of a build.
_UNOPTIMIZED = {"PIP_COMPILE": "false", "SKBUILD_CMAKE_BUILD_TYPE": "None"}


def stages():
    """Each stage's name, base and instructions."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            base, _, name = rest.split()
            found[name] = (base, steps := [])
        elif instruction not in ("", "#"):
            steps.append((instruction, rest))
    return found


class Image:
    """Stages share the one folder, since a venv cannot move. `COPY --from` then keeps only what it names."""

    def __init__(self, root, target, **arguments):
        self._root, self._arguments = root, arguments
        self.variables, self.entry_point, self.user = {"PATH": _BASE_PATH}, [], "root"
        self._build(target)

    def _inside(self, text):
        return re.sub(r"(?<![\w/:.])/(?=src|opt|tmp)", f"{self._root}/", text)

    def _build(self, stage):
        base, steps = stages()[stage]
        if base in stages():
            self._build(base)
        for instruction, rest in steps:
            getattr(self, f"_{instruction.lower()}")(self._inside(rest))

    def _env(self, rest):
        for name, _, value in (pair.partition("=") for pair in shlex.split(rest)):
            self.variables[name] = re.sub(r"\$(\w+)", lambda found: self.variables[found[1]], value)

    def _arg(self, rest):
        name, _, default = rest.partition("=")
        self.variables[name] = self._arguments.get(name, default)

    def _workdir(self, rest):
        self._folder = Path(rest)
        self._folder.mkdir(parents=True, exist_ok=True)

    def _user(self, rest):
        self.user = rest

    def _entrypoint(self, rest):
        self.entry_point = re.findall(r'"(.*?)"', rest)

    def _run(self, rest):
        # pip keeps this machine's settings, which may name a mirror.
        variables = os.environ | self.variables | _UNOPTIMIZED
        done = subprocess.run(rest, shell=True, cwd=self._folder, env=variables, capture_output=True)
        assert done.returncode == 0, f"RUN {rest}\n{done.stdout.decode()}{done.stderr.decode()}"

    def _copy(self, rest):
        match rest.split():
            case [".", destination]:
                _copy_context(Path(destination))
            case [option, source, destination] if option.startswith("--from=") and source == destination:
                Image(self._root, option.removeprefix("--from="), **self._arguments)
                for path in self._root.iterdir():
                    if not Path(source).is_relative_to(path):
                        shutil.rmtree(path)
            case _:
                raise NotImplementedError(f"COPY {rest}")


def _copy_context(destination):
    """.dockerignore leaves out everything, lets some names back in, and then leaves out patterns at any depth."""
    everything, *lines = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    ignore = shutil.ignore_patterns(*(line.removeprefix("**/") for line in lines if line.startswith("**/")))
    for name in (line.removeprefix("!") for line in lines if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, destination / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, destination)
