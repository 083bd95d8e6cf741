"""The trajectories that a replay began with. A live store moves on, and a resumed run must not."""

from __future__ import annotations

import json
from dataclasses import astuple

from art_trace import ArtError
from art_train.runs.folder import RunFolder
from art_train.stored import Entry

_FILE = "selection.json"


def save_selection(run: RunFolder, entries: list[Entry]) -> None:
    run.write(_FILE, json.dumps([astuple(entry) for entry in entries]))


def load_selection(run: RunFolder) -> list[Entry]:
    try:
        return [Entry(*row) for row in json.loads((run.path / _FILE).read_text())]
    except (OSError, ValueError, TypeError) as error:
        raise ArtError(
            f"Cannot read {run.path / _FILE}: {error}. Start another --run with --from this one."
        ) from error
