"""The actor that stands for one rollout worker.

It runs the crew of a local run, behind a loopback proxy of its own. The agent is in a child
process, as there, so that it can be killed and need not share this interpreter.
"""

from __future__ import annotations

import asyncio
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from art_trace import ArtError
from art_trace.trainer_api import Outbox, Parcel
from art_train.cluster.code import WHAT_IS_SHIPPED, enter_shipped_code
from art_train.cluster.mailbox import Mailbox
from art_train.cluster.messages import Asked, Cancel, Left, Order, Perform, Report
from art_train.cluster.relay import Relay
from art_train.rollout.crew import CrewPlan, Ending
from art_train.rollout.local_crew import local_crew
from art_train.rollout.messages import Ready

_REPORT_SECONDS = 5.0
_DYING_SECONDS = 1.0
_SURELY_NOT_FULL_BYTES = 4 << 20


class RolloutHost:
    async def start(self, plan: CrewPlan) -> tuple[Ready, str]:
        """Return what the agent takes, and the sender that this actor's parcels name."""
        enter_shipped_code()
        self._relay = Relay()
        self._endings = Mailbox[tuple[str, Ending | ArtError]]()
        self._rollouts: dict[str, asyncio.Task[None]] = {}
        self._resources = resources = AsyncExitStack()
        scratch = tempfile.TemporaryDirectory(prefix="art-outbox-", ignore_cleanup_errors=True)
        store = Path(resources.enter_context(scratch))
        self._outbox = Outbox(store)
        try:
            self._crew = await local_crew(plan, self._relay, store, 1, resources)
            return await self._crew.start(), self._outbox.sender
        except ArtError as error:
            await resources.aclose()
            raise ArtError(f"{error}\n{WHAT_IS_SHIPPED}") from None

    async def tell(self, orders: list[Order]) -> None:
        for order in orders:
            if isinstance(order, Perform):
                self._rollouts[order.run.id] = asyncio.create_task(self._perform(order))
            elif not isinstance(order, Cancel):
                self._relay.receive(order)
            elif rollout := self._rollouts.get(order.trajectory_id):
                rollout.cancel()

    async def questions(self) -> list[Asked | Left]:
        return await self._relay.questions.take()

    async def report(self) -> Report:
        endings = await self._endings.take(_REPORT_SECONDS)
        return Report(endings, await asyncio.to_thread(self._parcels))

    async def stop(self) -> None:
        """End the rollouts and their processes. The report under way returns at once."""
        for rollout in self._rollouts.values():
            rollout.cancel()
        await asyncio.gather(*self._rollouts.values(), return_exceptions=True)
        await self._crew.close()
        self._endings.close()

    async def clean_up(self) -> None:
        await self._resources.aclose()

    async def _perform(self, order: Perform) -> None:
        run = order.run
        try:
            ending = await self._crew.perform(run, self._relay.admitting(run.id), alone=order.alone)
            if ending.scored is None or not ending.finished or ending.finished.status == "error":
                # A node's processes do not all end at once. If this failure is the start of that,
                # it is never reported, and so never held against the model.
                await asyncio.sleep(_DYING_SECONDS)
            self._endings.put((run.id, ending))
        except Exception as error:  # Unreported, it would leave the trainer waiting for ever.
            said = str(error) if isinstance(error, ArtError) else f"A worker failed: {error!r}"
            self._endings.put((run.id, ArtError(said)))
        finally:
            del self._rollouts[run.id]

    def _parcels(self) -> list[Parcel]:
        """All that has been recorded so far. No copy is kept, as it would go with the node."""
        parcels = []
        with suppress(ArtError):  # Recording fails open, and the worker has warned of it.
            while True:
                batch = self._outbox.pending()
                parcels += batch
                for parcel in batch:
                    self._outbox.acknowledge(parcel)
                if sum(len(parcel.lines) for parcel in batch) < _SURELY_NOT_FULL_BYTES:
                    break
        return parcels
