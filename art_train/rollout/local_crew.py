"""Putting together a loopback proxy and the processes that call it."""

from __future__ import annotations

import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from art_trace.trainer_api import (
    Backend,
    Providers,
    Routes,
    listening,
    new_session,
    raise_file_limit,
    serving,
)
from art_train.rollout.command_crew import CommandCrew
from art_train.rollout.command_server import CommandServer
from art_train.rollout.crew import Crew, CrewPlan
from art_train.rollout.messages import Setup
from art_train.rollout.worker_crew import WorkerCrew


async def local_crew(
    plan: CrewPlan, policy: Backend, store: Path, workers: int, resources: AsyncExitStack
) -> Crew:
    """The proxy closes with `resources`, which the crew's own closing has to come before."""

    def setup_for(url: str) -> Setup:
        return Setup(
            agent=plan.agent,
            reward=plan.reward,
            store=str(store),
            url=url,
            policy=plan.policy,
            threads=plan.threads,
        )

    limits: dict[str, Any] = {
        "python": plan.python or sys.executable,
        "workers": workers,
        "timeout": plan.timeout,
    }
    raise_file_limit()
    if plan.command is None:
        return WorkerCrew(setup_for(await resources.enter_async_context(serving(policy))), **limits)
    providers = Providers(await resources.enter_async_context(new_session()))
    server = CommandServer(policy, providers, store, plan.policy)
    url = await resources.enter_async_context(listening(Routes(server, server)))
    return CommandCrew(plan.command, server, setup_for(url), **limits)
