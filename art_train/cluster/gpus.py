"""Who on the cluster gets a GPU."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from art_trace import ArtError
from art_train.cluster.actors import calling, spawn

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SUBMITTED_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_RESERVING_SECONDS = 60


def model_resources(device: str) -> dict[str, Any]:
    """No CPU is claimed, so that rollout workers, which start first, cannot crowd a model out."""
    on_gpu = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
    # Ray places an actor that claims nothing at random, so a token of memory gets them spread.
    return {"num_cpus": 0, "num_gpus": int(on_gpu), "memory": 2**20}


class Reservation:
    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])


@contextmanager
def trainers_gpu(device: str) -> Iterator[None]:
    """The trainer is no actor, so Ray would hand the GPU that it uses to a replica or a learner."""
    node = ray.get_runtime_context().get_node_id()
    offered = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == node)
    came_with_the_job = _SUBMITTED_JOB in os.environ and os.environ.get(_VISIBLE)
    if device not in ("auto", "cuda") or "GPU" not in offered or came_with_the_job:
        yield
        return
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    reservation = spawn(Reservation, num_cpus=0, num_gpus=1, scheduling_strategy=here)
    gpu = reservation.gpu.remote()
    if not ray.wait([gpu], timeout=_RESERVING_SECONDS)[0]:
        raise ArtError(
            "Ray has given out every GPU of this node, and the trainer needs one. Run art-train on "
            "another node."
        )
    before = os.environ.get(_VISIBLE)
    with calling():
        os.environ[_VISIBLE] = ray.get(gpu)
    try:
        yield
    finally:
        del os.environ[_VISIBLE]
        os.environ.update({} if before is None else {_VISIBLE: before})
