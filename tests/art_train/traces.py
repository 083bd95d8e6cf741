"""Putting trajectories into a store, as capture of a hosted model would."""

import safetensors.torch
import torch

from art_trace import Call, Trajectory
from art_trace.store.journal import journal_for


def add(store, group, reply, reward=None, *, status="ok", question=None, **call_fields):
    """Store a one-call trajectory, and return its id."""
    trajectory = Trajectory(group_id=group, status=status, input={"q": group}, output=reply)
    fields = {
        "trajectory_id": trajectory.id,
        "model": "teacher",
        "messages": [{"role": "user", "content": question or f"Question {group}?"}],
        "reply": {"role": "assistant", "content": reply},
    }
    journal_for(store.path).append(trajectory, Call(**fields | call_fields))
    if reward is not None:
        store.set_reward(trajectory.id, reward)
    return trajectory.id


def weights(result):
    tensors = safetensors.torch.load_file(f"{result['adapter']}/adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
