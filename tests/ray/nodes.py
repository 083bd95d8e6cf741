"""Real Ray nodes on loopback, which reach for no other address."""

import os
import time
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray still reports that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Despite its name: otherwise Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "only-for-these-tests",
    # A dead node is noticed in seconds, not in half a minute.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
    "RAY_memory_monitor_refresh_ms": "0",
}


class Node:
    """Its processes see its name as $NODE, and have a home and a temporary folder of their own."""

    def __init__(self, cluster, name, folder, **options):
        home = Path(folder, name)
        home.mkdir()
        # Without this file, Ray asks the clouds' metadata addresses where it is running, even
        # with its usage statistics and its dashboard turned off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": str(home), "TMPDIR": str(home), "NODE": name}
        with (
            patch.dict(os.environ, own | {"OPENAI_BASE_URL": "http://127.0.0.1:9/v1"}),
            chdir(home),
        ):
            self._node = cluster.add_node(
                node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=1, **options
            )
        self._cluster = cluster
        self.name = name
        self.is_alive = True

    def processes(self):
        found = []
        for info in (info for infos in self._node.all_processes.values() for info in infos):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(info.process.pid)
                found += [process, *process.children(recursive=True)]
        return found

    def running(self, words):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] if words in " ".join(process.cmdline()) else []
        return found

    def kill(self):
        """Its agents go first, which gives their actors a moment in which to blame them."""
        if not self.is_alive:
            return
        self.is_alive = False
        everything = self.processes()
        for processes in (self.running("art_train.rollout.worker"), everything):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)
        self._cluster.remove_node(self._node, allow_graceful=False)
