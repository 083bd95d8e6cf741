"""Objects between the trainer and one local helper, over torch.distributed.

Each helper has a group of two to itself. In one group of all, the first to die would take the rest
with it; and a default group would change how transformers and PEFT behave in the caller's process.
"""

from __future__ import annotations

import pickle
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed

TRAINER, HELPER = 0, 1

_JOINING = timedelta(seconds=60)
# A helper is idle for as long as rollouts take. A peer's death ends the wait at once.
_FOREVER = timedelta(days=3650)


class Link:
    """Every method raises RuntimeError once the other side is gone."""

    def __init__(self, meeting_place: Path, rank: int) -> None:
        dist: Any = torch.distributed  # Its stubs leave out most of what follows.
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        # Left alone, gloo listens on the address of the host's name, and a TCPStore on all of them.
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = _JOINING
        store = dist.FileStore(str(meeting_place), -1)
        store.set_timeout(_JOINING)
        self._group = gloo(store, rank, 2, options)
        self._peer = 1 - rank

    def send(self, message: object) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)]), data):
            self._group.send([tensor], self._peer, 0).wait(_FOREVER)

    def receive(self) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        self._group.recv([size], self._peer, 0).wait(_FOREVER)
        data = torch.empty(int(size), dtype=torch.uint8)
        self._group.recv([data], self._peer, 0).wait(_FOREVER)
        return pickle.loads(data.numpy().data)
