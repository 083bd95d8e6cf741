"""How a model writes its reasoning and its tool calls."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

Reasoning = Literal["never", "optional", "opened"]
"""`opened` means that the prompt itself ends inside the reasoning block."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls read: head, name, middle, arguments, (between, name, middle, arguments)..., tail."""

    head: str
    middle: str
    between: str | None
    """None where the model makes one call at a time."""
    tail: str

    @property
    def marker(self) -> str | None:
        """The tag that announces a call after free text. Without one, calls start the reply."""
        match = re.match(r"<[^<>\s]+>|\[[A-Z_]+\]", self.head)
        return match[0] if match else None

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Spell out (name, arguments) pairs."""
        assert self.between is not None or len(calls) == 1
        written = (self.between or "").join(
            name + self.middle + arguments for name, arguments in calls
        )
        return self.head + written + self.tail
