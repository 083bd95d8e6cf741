import os
import tempfile

import pytest

from tests.art_train.conftest import one_thread, project, store, tiny_model, train, write_agent
from tests.ray.nodes import ENVIRONMENT, Node

__all__ = ["one_thread", "project", "store", "tiny_model", "train", "write_agent"]

os.environ.update(ENVIRONMENT)  # Ray reads these when it is imported.
os.environ.pop("RAY_ADDRESS", None)


class Cluster:
    def __init__(self, folder):
        from ray import cluster_utils

        self._ray, self._folder = cluster_utils.Cluster(), folder
        self.head = Node(self._ray, "head", folder, num_gpus=2)  # Only as numbers to hand out.
        self.address = self._ray.address
        self.nodes = [self.head]

    def add_node(self, **options):
        self.nodes.append(Node(self._ray, f"worker{len(self.nodes)}", self._folder, **options))
        return self.nodes[-1]

    @property
    def flags(self):
        return {"ray": self.address, "device": "cpu"}

    def running(self, words):
        return [p for node in self.nodes if node.is_alive for p in node.running(words)]


@pytest.fixture(scope="session")
def running_cluster():
    # Not pytest's folder, whose name is too long for the sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster(folder)
        try:
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                node.kill()


@pytest.fixture
def cluster(running_cluster):
    """A head and a worker node, which is replaced if a test has killed it."""
    workers = [node for node in running_cluster.nodes[1:] if node.is_alive]
    running_cluster.worker = workers[0] if workers else running_cluster.add_node()
    return running_cluster
