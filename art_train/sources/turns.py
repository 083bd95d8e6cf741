"""`replay --method turns`: the policy's own samples at logged turns, with no tool or agent run."""

from __future__ import annotations

import asyncio
import copy
import inspect
import random
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from art_trace import ArtError, Call, Store, Trajectory
from art_trace.core.endings import ended_naturally
from art_trace.core.records import history_of, new_id, row_of, set_history
from art_trace.core.trainable import functions_as_tools
from art_trace.core.transcript import parse_message
from art_trace.trainer_api import ProviderError, chat_options
from art_train.config import ReplaySettings
from art_train.console import Console, counts
from art_train.policy.request import ChatRequest, read_request
from art_train.rollout.functions import load_function, score
from art_train.runs.folder import RunSpec
from art_train.scoring.advantages import ScoredGroup, drop_forced, score_group
from art_train.scoring.agreement import agreement, is_free_text
from art_train.scoring.evaluation import first_complaint
from art_train.scoring.judge import Judge
from art_train.sources.logs import StoreSource
from art_train.sources.schedule import SPARES_PER_GROUP, Draw, Schedule, next_temperature
from art_train.stored import Entry, load_batches
from art_train.types import RolloutResult, derive_seed

if TYPE_CHECKING:
    from art_train.policy.policy import Policy
    from art_train.runs.run import Run

_KEPT_OPTIONS = (
    *("tool_choice", "parallel_tool_calls", "response_format", "stop", "chat_template_kwargs"),
    *("max_tokens", "max_completion_tokens"),
    *("structured_outputs", "guided_json", "guided_choice", "guided_regex"),
)
"""What shapes a reply. A log's other fields were for its provider, and may be refused here."""
_MOST_HELD_OUT = 200
_HELD_OUT_AT_ONCE = 32
_SCORES_AT_ONCE = 32

Wait = Callable[[Any], Any]


class Turn(NamedTuple):
    entry: Entry
    call_id: str


class TurnLogs(StoreSource):
    """Finds the logged turns that can teach, and counts the others by reason. It loads no model."""

    def __init__(
        self, settings: ReplaySettings, entries: list[Entry], spec: RunSpec, console: Console
    ) -> None:
        reward = settings.reward
        self.function = (
            load_function(reward, "reward function") if isinstance(reward, str) else reward
        )
        self.judge = Judge(settings) if settings.judge else None
        self.by_agreement = self.function is None and self.judge is None
        self.turn_drops: Counter[str] = Counter()
        self._useful: dict[str, list[str]] = {}
        super().__init__(settings, entries, spec, console)
        self.turns, self.held_out_turns = map(self._turns_of, (self.training, self.held_out))

    def _turns_of(self, groups: list[list[Entry]]) -> list[Turn]:
        entries = (entry for group in groups for entry in group)
        return [Turn(e, call_id) for e in entries for call_id in self._useful.get(e.id, ())]

    def _surveyed(self, result: RolloutResult) -> None:
        super()._surveyed(result)
        if result.dropped and not result.dropped_calls:
            self.turn_drops[result.dropped] += len(result.policy_calls or result.trajectory.turns)
            return
        self.turn_drops.update(result.dropped_calls.values())
        logged = {call.id: call for call in result.trajectory.calls}
        for call in result.policy_calls:
            if call.id in result.dropped_calls:
                continue
            if reason := result.dropped or self._why_not(logged[call.id]):
                self.turn_drops[reason] += 1
            else:
                self._useful.setdefault(result.trajectory.id, []).append(call.id)

    def _why_not(self, logged: Call) -> str | None:
        if logged.reward is not None and logged.reward < 0:
            return "bad_turn"
        try:
            offered = {tool["function"]["name"] for tool in _request_of(logged).callable_tools}
        except ProviderError:
            return "unsupported_request"
        if not self.by_agreement:
            return None
        if not ended_naturally(logged.finish_reason):
            return "truncated"
        if any(call.name not in offered for call in parse_message(logged.reply).tool_calls):
            return "tool_not_offered"
        return "free_text" if not offered and is_free_text(logged.reply or {}) else None


@dataclass
class _Sampled:
    """A logged turn, and the policy's attempts at it."""

    log: Trajectory
    logged: Call
    seed: int
    group_id: str = field(default_factory=new_id)
    results: list[RolloutResult] = field(default_factory=list)

    @cached_property
    def answer_schema(self) -> dict[str, Any] | None:
        form = _request_of(self.logged).schema or {}
        return {"enum": form["choice"]} if "choice" in form else form.get("schema")


class TurnSource:
    """Gives each step turns whose samples differ in score, all sampled by the current weights."""

    def __init__(
        self, settings: ReplaySettings, logs: TurnLogs, run: Run, policy: Policy, wait: Wait
    ) -> None:
        self._settings = settings
        self._logs = logs
        self._run = run
        self._policy = policy
        self._wait = wait
        self._schedule = Schedule(len(logs.turns), run, skip_settled=True, passes=settings.epochs)

    def has_more(self) -> bool:
        return self._schedule.has_more()

    def take(self) -> Iterator[ScoredGroup]:
        """The next step's groups, dropped ones too. Lazy, so that their time is the step's."""
        settings = self._settings
        temperature = next_temperature(settings.temperature, settings.on_collapse, self._run)
        spare = settings.spare_groups
        yield from self._schedule.full_batch(
            settings.groups,
            SPARES_PER_GROUP * settings.groups if spare is None else spare,
            lambda draws: self._groups(draws, temperature),
        )

    def held_out_score(self) -> float | None:
        """The mean score of one greedy reply at held-out turns; agreement, under a judge."""
        turns = self._logs.held_out_turns
        turns = random.Random(0).sample(turns, min(len(turns), _MOST_HELD_OUT))
        scores = []
        for start in range(0, len(turns), _HELD_OUT_AT_ONCE):
            chosen = self._load([(turn, 0) for turn in turns[start : start + _HELD_OUT_AT_ONCE]])
            self._sample(chosen, 1, temperature=0.0)
            self._score(chosen)
            scores += [turn.results[0].trajectory.reward for turn in chosen]
        counted = [score for score in scores if score is not None]
        return fmean(counted) if counted else None

    def _groups(self, draws: list[Draw], temperature: float) -> list[ScoredGroup]:
        """A few samples go first. Where they all do what the log did, no more are spent."""
        settings, run = self._settings, self._run
        seeded = [(self._logs.turns[d.item], derive_seed(settings.seed, d.position)) for d in draws]
        turns = self._load(seeded)
        first = max(settings.rollouts // 4, 2)
        self._sample(turns, first, temperature)
        unsettled = [turn for turn in turns if not self._is_already_right(turn)]
        self._sample(unsettled, settings.rollouts - first, temperature)
        if self._logs.judge is None:
            self._score(turns)
        else:
            self._logs.judge.score_rollouts([turn.results for turn in unsettled])

        groups = [ScoredGroup.of(turn.group_id, turn.results) for turn in turns]
        for turn, group in zip(turns, groups, strict=True):
            score_group(group.results, settings)
            drop_forced(group, run.learner.has_choices)
            if not group.trained and self._is_already_right(turn):
                for result in group.results:
                    result.dropped = "already_right"
        results = [result for turn in turns for result in turn.results]
        run.log.append([row_of(result.trajectory) for result in results])
        run.log.append([call for result in results for call in result.trajectory.calls])
        run.log.rewards(results)
        if not run.progress.step and all(r.exclusion == "engine_fault" for r in results):
            faults = counts(Counter(str(result.exclusion) for result in results))
            raise ArtError(f"The policy answered no turn ({faults}).{first_complaint(results)}")
        return groups

    def _is_already_right(self, turn: _Sampled) -> bool:
        # Only agreement takes one answer in prose to be as good as another.
        if not self._logs.by_agreement and is_free_text(turn.logged.reply or {}):
            return False
        return all(_agreement(result, turn) == 1 for result in turn.results)

    def _load(self, seeded: Sequence[tuple[Turn, int]]) -> list[_Sampled]:
        entries = list({turn.entry.id: turn.entry for turn, _ in seeded}.values())
        ((_, loaded),) = load_batches(Store(self._settings.store), [entries])
        logs = {log.id: log for log in loaded}
        turns = []
        for turn, seed in seeded:
            log = logs[turn.entry.id]
            log.reward = turn.entry.reward
            turns.append(_Sampled(log, next(c for c in log.calls if c.id == turn.call_id), seed))
        return turns

    def _sample(self, turns: Sequence[_Sampled], count: int, temperature: float) -> None:
        """Add `count` attempts to each turn, all under way at once."""
        jobs = [(turn, len(turn.results) + n) for turn in turns for n in range(count)]

        async def attempts() -> list[RolloutResult]:
            return await asyncio.gather(*(self._attempt(*job, temperature) for job in jobs))

        for (turn, _), result in zip(jobs, self._wait(attempts()), strict=True):
            turn.results.append(result)

    async def _attempt(self, turn: _Sampled, number: int, temperature: float) -> RolloutResult:
        log, call, run = turn.log, _question(turn.logged), self._run
        origin = {"logged_trajectory": log.id, "logged_call": turn.logged.id}
        origin |= {"run": run.folder.name, "split": "train"}
        logged = {"logged_reply": turn.logged.reply, "logged_reward": log.reward}
        trajectory = Trajectory(
            group_id=turn.group_id,
            name=log.name,
            source="training",
            status="ok",
            input=copy.deepcopy(log.input),
            metadata=copy.deepcopy(
                log.metadata | origin | logged | {"step": run.progress.step + 1}
            ),
            calls=[call],
        )
        call.trajectory_id = trajectory.id
        result = RolloutResult(trajectory=trajectory, policy_calls=[call])
        seed = derive_seed(turn.seed, number)
        try:
            async for _ in self._policy.answer(
                call, temperature=temperature, seed=seed, affinity=turn.group_id
            ):
                pass
        except ProviderError as error:
            result.policy_calls, result.detail = [], str(error)
            result.exclusion = "engine_fault" if error.status >= 500 else "unsupported_request"
            if error.code == "context_length_exceeded":
                result.exclusion = "context_overflow"
            call.status, trajectory.status = "error", "discarded"
            call.error = trajectory.error = str(error)
        trajectory.output = (call.reply or {}).get("content")
        trajectory.ended_at = call.ended_at = time.time()
        return result

    def _score(self, turns: Sequence[_Sampled]) -> None:
        answered = [(r, turn) for turn in turns for r in turn.results if r.policy_calls]
        function = self._logs.function
        if function is None:
            for result, turn in answered:
                result.trajectory.reward = _agreement(result, turn)
                result.reward_source = "agreement"
            return

        def scored(result: RolloutResult) -> None:
            outcome = score(function, result.trajectory, self._wait)
            if outcome.fatal:
                raise ArtError(outcome.problem)
            result.trajectory.reward, result.reward_source = outcome.reward, outcome.source
            result.detail = outcome.problem

        results = [result for result, _ in answered]
        if inspect.iscoroutinefunction(function):  # Each thread only waits for the one loop.
            with ThreadPoolExecutor(_SCORES_AT_ONCE) as pool:
                list(pool.map(scored, results))
        else:
            list(map(scored, results))


def _question(logged: Call) -> Call:
    """A new request for what the logged one asked, in chat form whichever API carried it."""
    options = chat_options(logged).values
    call = Call(
        model=logged.model,
        tools=logged.tools or functions_as_tools(logged.params) or None,
        params={name: options[name] for name in _KEPT_OPTIONS if name in options},
    )
    set_history(call, history_of(logged))
    return call


def _request_of(logged: Call) -> ChatRequest:
    """Its tools and format alone, since the history is long and has been checked."""
    question = _question(logged)
    question.messages = [{"role": "user", "content": "."}]
    return read_request(question)


def _agreement(result: RolloutResult, turn: _Sampled) -> float:
    (call,) = result.trajectory.calls
    if call.reply is None or turn.logged.reply is None or call.finish_reason == "length":
        return 0.0
    return agreement(call.reply, turn.logged.reply, call.tools or (), turn.answer_schema)


@contextmanager
def event_loop() -> Iterator[Wait]:
    """Yield a function that waits for an awaitable. A notebook's own thread has a loop already."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="art-turns", daemon=True)

    async def awaited(value: Awaitable[Any]) -> Any:
        return await value

    def wait(value: Any) -> Any:
        if not inspect.isawaitable(value):
            return value
        future = asyncio.run_coroutine_threadsafe(awaited(value), loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def others_end() -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    thread.start()
    try:
        yield wait
    finally:
        wait(others_end())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
