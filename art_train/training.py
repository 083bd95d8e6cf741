"""An online run from start to end."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from art_trace import ArtError, Store
from art_train.console import Console, counts, step_line
from art_train.evaluation import Evaluator, check_the_agent_runs, first_complaint
from art_train.logbook import Logbook
from art_train.rollout.agents import running_agents
from art_train.runs import RunFolder
from art_train.scenarios import Scenario, load_scenarios, shuffled_forever
from art_train.settings import OnlineSettings

if TYPE_CHECKING:
    from art_train.online_step import Stepper

_STEPS_TO_PROVE_IDLE = 3
"""A run shorter than this may train nothing by bad luck alone."""


@dataclass
class _Progress:
    steps: int = 0
    updates: int = 0
    stopped: str | None = None
    last_metrics: dict[str, Any] = field(default_factory=dict)
    drops: Counter[str] = field(default_factory=Counter)


def run_online(settings: OnlineSettings) -> dict[str, Any]:
    console, store = Console(), Store(settings.store).path
    origin = None if settings.from_run is None else RunFolder.named(store, settings.from_run)
    name = _base_model(settings, origin)
    with running_agents(settings, store, console.warn) as agents:
        scenarios = load_scenarios(settings.scenarios, agents.signature)
        held_out = (
            None if settings.eval is None else load_scenarios(settings.eval, agents.signature)
        )
        if settings.run is None:
            run = RunFolder.fresh(store, agents.signature.name)
        else:
            run = RunFolder.named(store, settings.run)
        run.check_unused()

        # These bring in torch, which is slow, so the user's mistakes come first.
        from art_train.learner.update import Learner
        from art_train.local_model import local_model
        from art_train.model.loading import save_adapter
        from art_train.online_step import Stepper

        with local_model(name, origin.adapter if origin else None, settings) as model:
            logbook = Logbook(store, run.name, console)
            run.create(model.name, _plain(settings))
            console.say(f"Run {run.name}: " + "\n".join(model.describe()))
            agents.gateway.policy = model.policy
            learner = Learner(
                model.network, model.vocabulary, lr=settings.lr, token_budget=settings.token_budget
            )
            stepper = Stepper(settings, agents, model.engine, learner, logbook, console)
            evaluator = Evaluator(agents, held_out, logbook, console) if held_out else None
            result: dict[str, Any] = {"run": run.name, "adapter": str(run.adapter)}

            if evaluator is not None:
                console.say(f"eval before: {(before := evaluator.run(step=0))}")
                result["eval_before"] = before.reward
            started = time.perf_counter()
            order = shuffled_forever(scenarios, settings.seed)
            progress = _train(
                stepper, order, evaluator, lambda: save_adapter(model.adapter, run.adapter)
            )
            result |= {
                "steps": progress.steps,
                "updates": progress.updates,
                "seconds": time.perf_counter() - started,
                "drops": dict(progress.drops),
                "stopped": progress.stopped,
            }
            if evaluator is not None:
                console.say(f"eval after: {(after := evaluator.run(progress.steps))}")
                result["eval_after"] = after.reward
                logbook.step(progress.steps, progress.last_metrics | {"eval_reward": after.reward})
            return result


def _train(
    stepper: Stepper,
    order: Iterator[Scenario],
    evaluator: Evaluator | None,
    save: Callable[[], None],
) -> _Progress:
    settings, console = stepper.settings, stepper.console
    progress = _Progress()
    idle_steps, idle_drops = 0, Counter[str]()
    with console.bar("training", settings.steps, "step") as bar:
        for step in range(1, settings.steps + 1):
            judged, metrics = stepper.take(step, list(islice(order, settings.groups)))
            console.say(step_line(step, settings.steps, metrics))
            if (
                evaluator
                and settings.eval_every
                and step % settings.eval_every == 0
                and step < settings.steps
            ):
                console.say(f"eval: {(evaluation := evaluator.run(step))}")
                metrics["eval_reward"] = evaluation.reward
            stepper.logbook.step(step, metrics)
            bar.update()
            progress.steps, progress.last_metrics = step, metrics
            progress.drops.update(metrics["drops"])
            if metrics["trained_rollouts"]:
                save()
                progress.updates += 1
                idle_steps, idle_drops = 0, Counter()
                continue

            if step == 1:
                check_the_agent_runs(judged)
            idle_steps += 1
            idle_drops.update(metrics["drops"])
            all_wasted = idle_steps == settings.steps >= _STEPS_TO_PROVE_IDLE
            if idle_steps >= settings.patience or all_wasted:
                why = f"Nothing trained in {idle_steps} steps in a row ({counts(idle_drops)})."
                # A policy that has learnt to score the same every time is done, not broken.
                if not progress.updates or idle_drops.most_common(1)[0][0] != "equal_rewards":
                    raise ArtError(why + (first_complaint(judged) or _EQUAL_REWARDS_ADVICE))
                progress.stopped = why
                console.say(f"Stopping early. {why} Rollouts no longer differ in reward.")
                break
    if not progress.updates:
        console.warn(f"Nothing trained ({counts(idle_drops)}), so the adapter is as it began.")
        save()
    return progress


_EQUAL_REWARDS_ADVICE = (
    "\nGRPO learns from differences within a group. Give partial credit, add easier scenarios, or "
    "raise --rollouts, --temperature or --patience."
)


def _base_model(settings: OnlineSettings, origin: RunFolder | None) -> str:
    given = None if settings.model is None else os.fspath(settings.model)
    if origin is None:
        return given or ""
    inherited = origin.base_model()
    if given is not None and inherited not in (given, os.path.abspath(given)):
        raise ArtError(f"The run {origin.name!r} trained {inherited}, not {given}. Drop --model.")
    return inherited


def _plain(settings: OnlineSettings) -> dict[str, Any]:
    """The settings that were given as flags, or could have been."""
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in vars(settings).items()
    }
    return {name: value for name, value in values.items() if isinstance(value, str | int | float)}
