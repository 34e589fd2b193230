"""What benchmarks read from a running process, and how they print it. Linux only."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

PEERS = Path(__file__).parents[1] / ".venv-peers" / "bin"
_ISOLATED = "BENCHMARK_IN_OWN_NETWORK"

NO_POLLING = [f"--{name}-interval=3600" for name in ("health", "models", "metrics")]


def cpu_seconds(pid):
    """User and system time of all of the process's threads."""
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid gives.


def resident_bytes(pid="self", peak=False):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1])


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def print_table(title, columns, rows):
    table = Table(*columns, title=title, title_justify="left", box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=140).print(table)


def enter_own_network():
    """Starts this program again in a new network namespace, where a peer that binds every interface is harmless."""
    if _ISOLATED not in os.environ:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", "--net", *as_root, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_ISOLATED: "1"})
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if {link.get("ifname", "lo") for link in links} - {"lo"}:
        sys.exit("This benchmark runs only in a network namespace that has loopback alone.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
