"""A run's folder in the store: what it was trained from, and its adapter."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from art_trace import ArtError

FORMAT_VERSION = 1

_NAME = re.compile(r"\w[\w.+-]{0,99}")


@dataclass(frozen=True)
class RunFolder:
    name: str
    path: Path

    @classmethod
    def named(cls, store: Path, name: str) -> RunFolder:
        if not _NAME.fullmatch(name):
            raise ArtError(
                f"{name!r} cannot name a run. Use up to 100 letters, digits, '_', '.', '+' or '-'."
            )
        return cls(name, store / "runs" / name)

    @classmethod
    def fresh(cls, store: Path, agent_name: str) -> RunFolder:
        stem = re.sub(r"\W", "_", agent_name)[:60] + time.strftime("-%Y%m%d-%H%M%S")
        folders = (cls.named(store, stem if n == 1 else f"{stem}-{n}") for n in count(1))
        return next(folder for folder in folders if not folder.path.exists())

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def check_unused(self) -> None:
        # A run that failed before its first step leaves its name free.
        if self.adapter.exists():
            raise ArtError(
                f"The run {self.name!r} already exists. Choose another --run, and add "
                f"`--from {self.name}` to go on from its adapter."
            )

    def create(self, model: str, settings: dict[str, Any]) -> None:
        described = {"format": FORMAT_VERSION, "model": model, "settings": settings}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "run.json").write_text(json.dumps(described, indent=2) + "\n")
        except OSError as error:
            raise ArtError(f"Cannot write {self.path}: {error.strerror}. Check --store.") from error

    def base_model(self) -> str:
        """Return the model that this run's adapter belongs to."""
        file = self.path / "run.json"
        if not self.adapter.exists():
            known = sorted(path.parent.name for path in self.path.parent.glob("*/adapter"))
            raise ArtError(
                f"There is no trained run {self.name!r} in {self.path.parents[1]}. "
                + (f"Its runs are: {', '.join(known)}." if known else "Check --store.")
            )
        try:
            described = json.loads(file.read_text())
            if described["format"] > FORMAT_VERSION:
                raise ArtError(
                    f"The run {self.name!r} has format {described['format']}, and this release "
                    f"reads up to {FORMAT_VERSION}. Upgrade art-trace."
                )
            return str(described["model"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ArtError(f"Cannot read {file}: {error}. Restore it, or train again.") from error
