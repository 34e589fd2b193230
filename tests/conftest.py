import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail the run if any test is skipped.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("fail_on_skip") and reporter and reporter.stats.get("skipped"):
        reporter.write_line(f"\nSkipped: {', '.join(report.nodeid for report in reporter.stats['skipped'])}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
