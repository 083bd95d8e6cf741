"""The process of a local helper."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from typing import Any

from art_trace import ArtError
from art_train.learner.parallel_helper import HelpingLearner
from art_train.learner.parallel_link import HELPER, Link


def main(meeting_place: str) -> None:
    threading.Thread(target=_end_with_the_trainer, daemon=True).start()
    # The trainer waits for this line, or for the pipe to close, before it blocks on the meeting.
    os.write(1, b"\n")
    os.dup2(2, 1)
    link = Link(Path(meeting_place), HELPER)
    try:
        helper = HelpingLearner(_receive(link))
        answer = None
        while True:
            _send(link, answer)
            answer = helper.compute(*_receive(link))
    except ArtError as error:
        _send(link, error)
        threading.Event().wait()


def _send(link: Link, message: object) -> None:
    try:
        link.send(message)
    except RuntimeError:
        os._exit(0)


def _receive(link: Link) -> Any:
    try:
        return link.receive()
    except RuntimeError:
        os._exit(0)


def _end_with_the_trainer() -> None:
    """It holds the other end of stdin, so not even SIGKILL to it leaves this process on a GPU."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
