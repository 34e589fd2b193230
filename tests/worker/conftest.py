import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import SMOLLM2

_ORACLE = Path(__file__).parents[2] / ".venv-oracle/bin/python"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder that `oracle.py` fills, once for all of pytest's processes."""
    assert _ORACLE.exists(), "these tests need transformers and peft: run `make oracle`"
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = shared / "models"
    with (shared / "models.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = tmp_path_factory.mktemp("oracle")
            subprocess.run([_ORACLE, "-P", Path(__file__).with_name("oracle.py"), partial, SMOLLM2], check=True)
            partial.rename(folder)
    return folder
