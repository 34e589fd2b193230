import gc
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, settings

from warmpod_proto.runtime.tuning import collect_garbage_seldom

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail the run if any test is skipped.")


def pytest_configure():
    collect_garbage_seldom()


def pytest_collection_finish():
    """Or every full collection would scan torch and the client libraries, which the test modules have imported."""
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Says which tests were left out, and why."""
    left_out = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", ()):
        left_out[report.longrepr[-1]][report.nodeid.partition("[")[0]] += 1
    for reason, tests in left_out.items():
        terminalreporter.write_line(f"\n{reason}", yellow=True)
        for name, cases in sorted(tests.items()):
            terminalreporter.write_line(f"  {name}" + (f" ({cases} cases)" if cases > 1 else ""))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("fail_on_skip") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, and --fail-on-skip is set.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
