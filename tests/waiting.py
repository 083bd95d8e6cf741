"""Waiting for what other threads and processes do."""

import subprocess
import time


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_running(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1] not in ("", "Z")


def assert_all_end(pids, seconds=20):
    """One look is not enough: an exiting process still runs after its pipes have closed."""
    pids = list(pids)
    assert pids
    eventually(lambda: not any(map(is_running, pids)), seconds)
