"""The default group: trajectories of one function with the same arguments."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from art_trace.capture.secrets import Secrets, secrecy
from art_trace.capture.snapshot import Snapshot
from art_trace.records import Message

_sorted_json = json.JSONEncoder(sort_keys=True).encode


@dataclass(slots=True)
class Arguments:
    """A trajectory's input as it was when it opened; agents go on to change their arguments."""

    stored: dict[str, Any]
    identifying: dict[str, Any]
    """Those that say which task this is. A credential does not."""
    identify_the_task: bool
    """False if one has no stable JSON form or all are secret, so the first request stands in."""

    @classmethod
    def of(cls, arguments: dict[str, Any], secrets: Secrets) -> Arguments:
        stored, identifying, all_stable = {}, {}, True
        for name, value in arguments.items():
            snapshot = Snapshot(secrets)
            stored[name] = snapshot.of_named(name, value, is_argument=True)
            if secrecy(name) == "certain":
                continue
            if snapshot.stable:
                identifying[name] = stored[name]
            all_stable &= snapshot.stable
        return cls(stored, identifying, all_stable and bool(identifying or not arguments))


def group_id(*parts: object) -> str:
    """Hash JSON values to the same id in every process."""
    return hashlib.sha256(_sorted_json(parts).encode()).hexdigest()[:32]


def group_of_opening(messages: list[Message]) -> str:
    """The same opening prompt means the same group."""
    return group_id(messages)
