"""The worker process: imports the agent, and runs the rollouts that the trainer sends.

Nothing here may import torch: `--agent-python` needs only the base install.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import inspect
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from art_trace import ArtError, Call, Trajectory
from art_trace.trainer_api import Choice, Rollout, route_to_policy
from art_train.rollout import messages
from art_train.rollout.functions import describe, load_function
from art_train.rollout.messages import (
    Finished,
    Heartbeat,
    Ready,
    Refused,
    Run,
    Score,
    Scored,
    Setup,
)
from art_train.scoring.function import score

_HEARTBEAT_SECONDS = 0.25


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: messages.Message) -> None:
        with self._lock, suppress(OSError):  # The listener deals with a trainer that is gone.
            self._socket.sendall(messages.encode(message))

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            for line in self._socket.makefile("rb"):
                self.inbox.put(messages.decode(line))
        # However the trainer ended, neither this process nor the agent's children outlive it.
        os.killpg(os.getpid(), signal.SIGKILL)


class Worker:
    def __init__(self, setup: Setup, channel: Channel) -> None:
        route_to_policy(Path(setup.store), setup.url, setup.policy)
        self._channel = channel
        self._alone = setup.threads == 1
        # One loop for all rollouts, since an async client made at import belongs to one loop.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        agent = load_function(setup.agent, "agent") if setup.agent else None
        self._reward = load_function(setup.reward, "reward function") if setup.reward else None
        if self._reward is not None:
            try:
                inspect.signature(self._reward).bind(None)
            except TypeError:
                problem = (
                    f"The reward function {setup.reward} must take one argument, the trajectory."
                )
                raise ArtError(problem) from None
        if agent is None:
            channel.send(Ready(name="", parameters={}, required=[]))
            return
        self._agent = agent
        everything = inspect.signature(self._agent).parameters.values()
        self._parameters = [
            p for p in everything if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self._takes_all = not self._parameters and any(p.kind == p.VAR_KEYWORD for p in everything)
        channel.send(
            Ready(
                name=getattr(self._agent, "__name__", type(self._agent).__name__),
                parameters={
                    p.name: getattr(p.annotation, "__name__", str(p.annotation))
                    for p in self._parameters
                },
                required=[p.name for p in self._parameters if p.default is p.empty],
            )
        )

    def serve(self) -> None:
        if not self._alone:
            self._loop.call_soon(self._beat)
            threading.Thread(target=self._run_loop, daemon=True).start()
        while True:
            task = self._channel.inbox.get()
            do: Callable[[Any], None] = self._score if isinstance(task, Score) else self._run
            if self._alone:
                # On the thread that imported the agent, which SQLite and signals insist on.
                contextvars.Context().run(do, task)
            else:
                threading.Thread(target=do, args=(task,), daemon=True).start()

    def _run_loop(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # One rollout's; its task holds it too.
                self._loop.run_forever()

    def _beat(self) -> None:
        self._channel.send(Heartbeat())
        self._loop.call_later(_HEARTBEAT_SECONDS, self._beat)

    def _run(self, run: Run) -> None:
        trajectory = run.trajectory()
        rollout = Rollout(trajectory)
        problem = None
        try:
            with rollout:
                trajectory.output = self._output(self._call(run))
        except BaseException as error:
            problem = describe(error)
        reason = problem if trajectory.status == "error" else trajectory.error
        self._channel.send(Finished.of(trajectory, reason))
        function = self._reward or rollout.scorer
        if function is not None and trajectory.status == "ok":
            self._channel.send(score(function, trajectory, self._resolve))
        else:
            self._channel.send(Scored(id=run.id, reward=trajectory.reward, source="art.reward"))

    def _score(self, task: Score) -> None:
        assert self._reward is not None
        trajectory = Trajectory(**task.trajectory)
        trajectory.calls = [
            Call(**call | {"other_choices": [Choice(**other) for other in call["other_choices"]]})
            for call in task.trajectory["calls"]
        ]
        self._channel.send(score(self._reward, trajectory, self._resolve))

    def _call(self, run: Run) -> Any:
        # A copy, so that the reward function sees the scenario whatever the agent does to it.
        scenario = copy.deepcopy(run.scenario)
        if self._takes_all:
            return self._agent(**scenario)
        given = [p for p in self._parameters if p.name in scenario]
        positional = [
            scenario.get(p.name, p.default) for p in self._parameters if p.kind == p.POSITIONAL_ONLY
        ]
        named = {p.name: scenario[p.name] for p in given if p.kind != p.POSITIONAL_ONLY}
        return self._agent(*positional, **named)

    def _output(self, result: Any) -> Any:
        """A generator does its work only when it is drained."""
        if inspect.isasyncgen(result):
            return self._resolve(_drain(result))
        return list(result) if inspect.isgenerator(result) else self._resolve(result)

    def _resolve(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        if self._alone:
            return self._loop.run_until_complete(result)
        return asyncio.run_coroutine_threadsafe(_wait_for(result), self._loop).result()


async def _drain(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


async def _wait_for(result: Awaitable[Any]) -> Any:
    return await result


def main() -> None:
    descriptor, protocol = map(int, sys.argv[1:3])
    del sys.argv[1:]  # An agent may parse its arguments at import.
    channel = Channel(descriptor)
    try:
        if protocol != messages.PROTOCOL:
            raise ArtError(f"Install the trainer's version of art-trace for {sys.executable}.")
        worker = Worker(channel.inbox.get(), channel)
    except ArtError as error:
        channel.send(Refused(reason=str(error)))
        threading.Event().wait()
    worker.serve()


if __name__ == "__main__":
    main()
