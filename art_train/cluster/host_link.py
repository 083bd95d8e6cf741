"""The trainer's side of one rollout actor: its rollouts, its calls to the policy, its records."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

import ray

from art_trace import ArtError, Call
from art_trace.trainer_api import Inbox, Parcel, ProviderError
from art_train.cluster.actors import ActorLost, calling, spawn
from art_train.cluster.host import RolloutHost
from art_train.cluster.mailbox import Mailbox
from art_train.cluster.messages import Asked, Cancel, Growth, Order, Perform, Report, Spellings
from art_train.rollout.crew import CrewPlan, Ending
from art_train.rollout.gateway import Gateway
from art_train.rollout.messages import Ready, Run

_STOPPING_SECONDS = 15
_SILENT_SECONDS = 60.0
"""It reports every few seconds. Ray notices a silent node, but not a frozen actor on a live one."""
_REPLY_FIELDS = (
    *("status", "reply", "finish_reason", "other_choices", "usage"),
    *("token_ids", "logprobs", "policy_version"),
)
_PROMPT_FIELDS = ("prompt_token_ids", "sampling")


class HostLink:
    def __init__(self, gateway: Gateway, inbox: Inbox, warn: Callable[[str], None]) -> None:
        self._gateway = gateway
        self._inbox = inbox
        self._warn = warn
        self._actor = spawn(RolloutHost, num_cpus=1)
        self._sender: str | None = None
        self._stopped = False
        self._orders = Mailbox[Order]()
        self._endings: dict[str, asyncio.Future[Ending | ArtError]] = {}
        self._answers: dict[int, asyncio.Task[None]] = {}
        self._spelled: set[int] = set()
        self._reporting: asyncio.Task[None] | None = None

    @property
    def load(self) -> int:
        return len(self._endings)

    async def placed(self) -> None:
        with calling():
            await self._actor.__ray_ready__.remote()

    async def start(self, plan: CrewPlan) -> Ready:
        with calling():
            started: tuple[Ready, str] = await self._actor.start.remote(plan)
        agent, self._sender = started
        return agent

    async def perform(self, run: Run, alone: bool) -> Ending:
        ended = self._endings[run.id] = asyncio.Future[Ending | ArtError]()
        self._orders.put(Perform(run, alone))
        try:
            ending = await ended
        except asyncio.CancelledError:
            self._orders.put(Cancel(run.id))
            raise
        finally:
            del self._endings[run.id]
        if isinstance(ending, ArtError):
            raise ending
        return ending

    async def serve(self) -> None:
        """Return after `stop`, or raise `ActorLost`."""
        self._reporting = asyncio.create_task(self._take_reports())
        others = [asyncio.create_task(loop) for loop in (self._tell(), self._take_questions())]
        tasks = [self._reporting, *others]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with calling():
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def stop(self) -> None:
        """Let it end its processes, and hand over the last of its records."""
        with suppress(ActorLost, TimeoutError), calling():
            async with asyncio.timeout(_STOPPING_SECONDS):
                await self._actor.stop.remote()
                self._stopped = True
                if self._reporting is not None:
                    await asyncio.wait([self._reporting])

    def close(self) -> None:
        """What it had not reported by now is lost, even if its node comes back."""
        ray.kill(self._actor)
        for answer in self._answers.values():
            answer.cancel()
        for ended in self._endings.values():
            if not ended.done():
                ended.set_result(Ending(lost=True))
        if self._sender is not None:
            self._inbox.mark_gone(self._sender)

    async def _tell(self) -> None:
        # One call at a time: an async actor may run its calls in any order.
        while True:
            await self._actor.tell.remote(await self._orders.take())

    async def _take_reports(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopped
            try:
                async with asyncio.timeout(_SILENT_SECONDS):
                    report: Report = await self._actor.report.remote()
            except TimeoutError:
                raise ActorLost(f"it was silent for {_SILENT_SECONDS:.0f} seconds") from None
            if report.parcels:
                await asyncio.to_thread(self._store, report.parcels)
            for trajectory_id, ending in report.endings:
                if (ended := self._endings.get(trajectory_id)) and not ended.done():
                    ended.set_result(ending)
        await self._actor.clean_up.remote()

    def _store(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            try:
                self._inbox.accept(parcel)
            except ArtError as error:  # Training needs nothing from the store.
                self._warn(f"Not recorded: {error}")

    async def _take_questions(self) -> None:
        while True:
            for message in await self._actor.questions.remote():
                if isinstance(message, Asked):
                    self._begin_answer(message)
                elif answer := self._answers.get(message.number):
                    answer.cancel()

    def _begin_answer(self, asked: Asked) -> None:
        answer = self._answers[asked.number] = asyncio.create_task(self._answer(asked))
        answer.add_done_callback(lambda _: self._answers.pop(asked.number))

    async def _answer(self, asked: Asked) -> None:
        number, call, has_begun = asked.number, asked.question.call, False
        try:
            async with aclosing(self._gateway.answer(asked.question)) as growth:
                async for _ in growth:
                    if asked.question.stream:
                        self._send_growth(number, call, has_begun=has_begun, is_final=False)
                        has_begun = True
        except ProviderError as refusal:
            self._orders.put(Growth(number, {}, is_final=True, refusal=refusal))
        else:
            self._send_growth(number, call, has_begun=has_begun, is_final=True)

    def _send_growth(self, number: int, call: Call, *, has_begun: bool, is_final: bool) -> None:
        sampled = [call.token_ids, *(choice.token_ids for choice in call.other_choices)]
        if new := {token for tokens in sampled for token in tokens or ()} - self._spelled:
            self._spelled |= new
            self._orders.put(Spellings({token: self._gateway.token_bytes(token) for token in new}))
        names = _REPLY_FIELDS if has_begun else _REPLY_FIELDS + _PROMPT_FIELDS
        growth = Growth(number, {name: getattr(call, name) for name in names}, is_final)
        # Each holds the whole reply so far, so of those after the first only the latest matters.
        self._orders.put(growth, key=number if has_begun else None)
