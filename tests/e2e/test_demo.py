"""`warmpod demo`, from the checkout. `tests/charts/test_images.py` runs it from a clean install."""

import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support.models import SMOLLM2
from tests.support.processes import wait_until, warmpod


def row(output, label):
    """Round robin's figure and the default's."""
    return [
        int(figure.replace(",", ""))
        for figure in re.findall(r"([\d,]+)(?:%| ms| of)", re.search(f"{label}.*", output)[0])
    ]


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_serve_keeps_the_fleet_up_until_ctrl_c():
    with warmpod("demo", "--serve") as demo:
        wait_until(lambda: "Ctrl-C" in demo.output() or not demo.running(), "the comparison", 170)
        round_robin, default = row(demo.output(), "Cache hit rate")
        assert default >= round_robin + 15

        curl = re.search(r"curl .*", demo.output())[0]
        answers = [subprocess.check_output(curl, shell=True, text=True) for _ in range(2)]
        assert [int(re.search(r"x-warmpod-cached-tokens: (\d+)", answer)[1]) > 0 for answer in answers] == [False, True]
        with urllib.request.urlopen(re.search(r"Status page: (\S+)", demo.output())[1]) as page:
            assert page.headers.get_content_type() == "text/html"

        fleet = children(demo)
        demo.send(signal.SIGINT)
        assert demo.wait() == 0
        assert len(fleet) == 6
        assert not any(map(alive, fleet))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_demo_that_is_stopped_early(signal_number):
    with warmpod("demo", "--workers", 2) as demo:
        wait_until(lambda: len(children(demo)) == 2, "the workers")
        fleet = children(demo)
        demo.send(signal_number)
        assert demo.wait() != 0
        wait_until(lambda: not any(map(alive, fleet)), "the workers' end")
        assert "Traceback" not in demo.output()


def test_a_real_model_runs_the_same_comparison():
    with warmpod("demo", "--model", SMOLLM2) as demo:
        assert demo.wait(170) == 0
        round_robin, default = row(demo.output(), "Cache hit rate")
        assert default > round_robin
        assert "simulated" not in demo.output()


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with warmpod("demo", "--model", tmp_path, "--workers", 1) as demo:
        assert demo.wait() == 2
        assert re.search(f"the worker stopped: .*{tmp_path}", demo.output())
