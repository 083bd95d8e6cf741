"""The policy as a rollout actor's proxy sees it: every answer comes from the trainer."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from itertools import count

from art_trace.trainer_api import Question
from art_train.cluster.mailbox import Mailbox
from art_train.cluster.messages import Asked, Growth, Left, Spellings
from art_train.rollout.gateway import rollout_is_over


class Relay:
    def __init__(self) -> None:
        self.questions = Mailbox[Asked | Left]()
        self._open: set[str] = set()
        self._numbers = count()
        self._waiting: dict[int, asyncio.Queue[Growth]] = {}
        self._spellings: dict[int, bytes] = {}

    @contextmanager
    def admitting(self, trajectory_id: str) -> Iterator[None]:
        """The deadline is kept here, and the trainer hears of it later."""
        self._open.add(trajectory_id)
        try:
            yield
        finally:
            self._open.remove(trajectory_id)

    def token_bytes(self, token: int) -> bytes:
        return self._spellings[token]

    async def answer(self, question: Question) -> AsyncGenerator[None]:
        call = question.call
        if call.trajectory_id and call.trajectory_id not in self._open:
            raise rollout_is_over()
        number, is_final = next(self._numbers), False
        arrivals = self._waiting[number] = asyncio.Queue[Growth]()
        self.questions.put(Asked(number, question))
        try:
            while not is_final:
                growth = await arrivals.get()
                is_final = growth.is_final
                if growth.refusal is not None:
                    raise growth.refusal
                for name, value in growth.fields.items():
                    setattr(call, name, value)
                yield
        finally:
            del self._waiting[number]
            if not is_final:
                self.questions.put(Left(number))

    def receive(self, message: Growth | Spellings) -> None:
        if isinstance(message, Spellings):
            self._spellings |= message.tokens
        elif message.number in self._waiting:
            self._waiting[message.number].put_nowait(message)
