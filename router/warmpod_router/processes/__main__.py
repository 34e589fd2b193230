"""The program of a front end. Only the router starts it."""

import ctypes
import os
import signal
import sys

from warmpod_proto.runtime.tuning import collect_garbage_seldom

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    folder, parent = sys.argv[1:]
    # A terminal sends these to every process of the router, and the scheduler acts on them for all.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # The kernel ends this process with its parent, even if it is stopped or stuck by then.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent):
        collect_garbage_seldom()
        from warmpod_router.processes.child import main

        sys.exit(main(folder))
