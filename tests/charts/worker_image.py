"""The Dockerfile's worker stage. It installs a second torch, so only `make test-worker-image` runs it."""

import pytest

from tests.charts.dockerfile import Image
from tests.support.processes import Process, free_address


@pytest.mark.timeout(1800)
def test_the_worker_image_serves_a_real_model(tmp_path):
    image, address = Image(tmp_path, "worker", TORCH="torch==2.13.0"), free_address()
    command = [*image.entry_point, "worker", "--model=HuggingFaceTB/SmolLM2-135M-Instruct", f"--listen={address}"]
    with Process(*command, env=image.variables, cwd=tmp_path) as worker:
        worker.wait_for(f"http://{address}/health", 600)
