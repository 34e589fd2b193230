"""What `helm test` and the alerts see of an install that does not work."""

import contextlib
import sys
import urllib.request

from tests.charts.chart import CHART
from tests.support.fleet import INSTANT, Worker
from tests.support.processes import Process, free_address, wait_until, warmpod


@contextlib.contextmanager
def router(*flags):
    listen, admin = free_address(), free_address()
    with warmpod("router", "--listen", listen, "--admin", admin, *flags) as process:
        process.wait_for(f"http://{admin}/readyz")
        yield f"http://{listen}", f"http://{admin}"


def complaint(urls, secrets):
    with Process(sys.executable, CHART / "files/check_routing.py", *urls, secrets, 1) as check:
        assert check.wait() == 1
        return check.output()


def test_a_selector_that_matches_nothing(tmp_path):
    with router() as urls:
        assert "Check that pods.selector matches ready pods" in complaint(urls, tmp_path)
    assert f"Cannot reach {urls[0]}" in complaint(urls, tmp_path)


def test_an_engine_without_events(tmp_path):
    def metrics():
        with urllib.request.urlopen(f"{urls[1]}/metrics", timeout=60) as response:
            return response.read().decode()

    with Worker(*INSTANT, events=False) as worker, router("--pod", worker.wait().pod) as urls:
        assert "No pod's KV events arrive" in complaint(urls, tmp_path)
        wait_until(lambda: 'warmpod_publishers{state="estimated"} 1.0' in metrics(), "what WarmpodEventsMissing reads")
