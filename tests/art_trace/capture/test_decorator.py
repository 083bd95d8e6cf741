import asyncio
import functools
import inspect
import random

import pytest

import art_trace as art
from tests.art_trace.capture.agents import ask, questions
from tests.provider import SUNNY


def test_a_function_is_recorded_with_its_input_as_it_was(provider, store, warned):
    @art.trajectory(metadata={"team": "a"})
    def answer(notes: list, *more, tone="dry", **extra) -> str:
        """Answer."""
        notes.append("changed")
        art.metric("hops", 2)
        art.reward(0.5)
        art.current().metadata["id"] = art.current().id
        assert store.trajectories()[0].status == "running"
        return ask(provider.url)

    assert answer(["a"], 1, lang="de") == SUNNY
    [t] = store.trajectories()
    assert (t.name, t.status, t.output, t.reward) == ("answer", "ok", SUNNY, 0.5)
    assert t.input == {"notes": ["a"], "more": [1], "tone": "dry", "lang": "de"}
    assert (t.metrics, t.metadata) == ({"hops": 2.0}, {"team": "a", "id": t.id})
    assert str(inspect.signature(answer)) == "(notes: list, *more, tone='dry', **extra) -> str"
    assert answer.__doc__ == "Answer."
    assert warned() == []


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt("no")])
def test_an_exception_is_recorded_and_propagates(error, store):
    @art.trajectory(reward=lambda t: 1)
    def agent():
        raise error

    with pytest.raises(type(error)) as raised:
        agent()
    [t] = store.trajectories()
    assert raised.value is error
    assert (t.status, t.error, t.reward) == ("error", f"{type(error).__name__}: no", None)


def test_wrong_arguments_raise_pythons_own_error():
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        art.trajectory(lambda question: None)()


def test_discard_keeps_the_agent_running(store):
    assert art.trajectory(lambda: art.discard("flaky tool") or "done")() == "done"
    [t] = store.trajectories()
    assert (t.status, t.error, t.output) == ("discarded", "flaky tool", "done")


def test_concurrent_coroutines_keep_their_own_calls(provider, store):
    @art.trajectory
    async def agent(name):
        for _ in range(2):
            await asyncio.to_thread(ask, provider.url, name)

    async def main():
        await asyncio.gather(*map(agent, "abc"))

    assert inspect.iscoroutinefunction(agent)
    asyncio.run(main())
    assert [questions(t) for t in store.trajectories()] == [["a"] * 2, ["b"] * 2, ["c"] * 2]


def test_a_generator_is_in_its_trajectory_only_while_it_runs(provider, store):
    @art.trajectory
    def agent():
        sent = yield ask(provider.url, "first")
        with art.untraced():
            yield "paused"
            ask(provider.url, "hidden")
        try:
            yield ask(provider.url, sent)
        except KeyError:
            return "caught"

    assert inspect.isgeneratorfunction(agent)
    steps = agent()
    next(steps)
    assert art.current().id is None
    ask(provider.url, "the consumer's")
    steps.send("second"), next(steps)
    with pytest.raises(StopIteration, match="caught"):
        steps.throw(KeyError())
    [t] = store.trajectories()
    assert (t.status, t.output, questions(t)) == ("ok", "caught", ["first", "second"])


def test_generators_run_to_the_end_or_closed_early(provider, store):
    @art.trajectory(reward=lambda t: len(t.output))
    def agent():
        try:
            yield from "ab"
        finally:
            ask(provider.url, "cleanup")

    @art.trajectory(reward=lambda t: len(t.output))
    async def async_agent():
        try:
            yield "a"
            yield "b"
        finally:
            ask(provider.url, "cleanup")

    async def main():
        assert [(item, art.current().id) async for item in async_agent()] == [
            ("a", None),
            ("b", None),
        ]
        steps = async_agent()
        await anext(steps)
        await steps.aclose()

    assert inspect.isasyncgenfunction(async_agent)
    list(agent())
    next(agent())
    asyncio.run(main())
    stored = [(t.status, t.output, t.reward, questions(t)) for t in store.trajectories()]
    assert stored == [("ok", ["a", "b"], 2, ["cleanup"]), ("ok", ["a"], None, ["cleanup"])] * 2


def test_a_coroutine_behind_a_plain_wrapper_is_followed(provider, store):
    async def inner(question):
        return ask(provider.url, question)

    agent = art.trajectory(functools.wraps(inner)(lambda question: inner(question)))
    assert asyncio.run(agent("q")) == SUNNY
    assert [(t.output, questions(t)) for t in store.trajectories()] == [(SUNNY, ["q"])]


def test_a_returned_generator_is_followed_and_ends_the_trajectory_even_if_unread(provider, store):
    agent = art.trajectory(lambda: (ask(provider.url, text) for text in "ab"))
    assert list(agent()) == [SUNNY] * 2
    agent()
    assert [(t.status, questions(t)) for t in store.trajectories()] == [
        ("ok", ["a", "b"]),
        ("ok", []),
    ]


def test_methods_leave_out_self_and_cls(store):
    class Agent:
        @art.trajectory
        def run(self, x):
            return x

        @art.trajectory
        @classmethod
        def build(cls, x):
            return cls.__name__

    class Other:
        @art.trajectory
        def run(self, x):
            return x

    assert [Agent().run(1), Agent().run(1), Other().run(1), Agent.build(1)] == [1, 1, 1, "Agent"]
    first, second, other, _ = stored = store.trajectories()
    assert [t.input for t in stored] == [{"x": 1}] * 4
    assert first.group_id == second.group_id != other.group_id


def test_a_nested_decorator_joins_the_outer_trajectory(provider, store):
    @art.trajectory(group="inner", reward=lambda t: 9)
    def inner():
        ask(provider.url, "inner")
        raise ValueError

    @art.trajectory(group="outer")
    def outer():
        with pytest.raises(ValueError):
            inner()
        with art.trajectory("block") as block:
            block.output = "the block's"
            ask(provider.url, "block")
        assert art.current().output is None

    outer()
    [t] = store.trajectories()
    assert (t.name, t.group_id, t.status, t.reward) == ("outer", "outer", "ok", None)
    assert questions(t) == ["inner", "block"]


def test_blocks_sync_and_async_from_one_tracer(provider, store):
    async def score(t):
        return len(t.output)

    tracer = art.trajectory(name="block", reward=score)

    async def block(text):
        async with tracer as current:
            await asyncio.sleep(0)
            ask(provider.url, text)
            current.output = text

    async def main():
        await asyncio.gather(block("a"), block("bb"))

    asyncio.run(main())
    with tracer as current:
        ask(provider.url, "a")
        current.output = "ccc"
    a, b, c = stored = store.trajectories()
    assert [(questions(t), t.reward) for t in stored] == [(["a"], 1), (["bb"], 2), (["a"], 3)]
    assert a.group_id == c.group_id != b.group_id


def test_a_trajectory_with_no_call_warns_once(warned):
    @art.trajectory
    def idle():
        pass

    idle(), idle()
    assert ["idle ended with no captured model call" in message for message in warned()] == [True]


@pytest.mark.parametrize("why", ["outside", "disabled", "unsampled", "untraced"])
def test_nothing_is_recorded(why, provider, store, monkeypatch, warned):
    def agent():
        art.reward(1), art.metric("a", 1), art.discard("no"), ask(provider.url)
        return art.current().id

    monkeypatch.setenv("ART_DISABLED", str(int(why == "disabled")))
    art.configure(sample=int(why != "unsampled"))
    agent = agent if why == "outside" else art.trajectory(agent, reward=lambda t: 1 / 0)
    assert (art.untraced()(agent) if why == "untraced" else agent)() is None
    assert not store.path.exists()
    assert warned() == []


def test_sampling_keeps_or_drops_whole_trajectories_and_draws_no_random_number(store):
    art.configure(sample=0.5)
    state = random.getstate()
    outer = art.trajectory(art.trajectory(lambda: None, name="inner"), name="outer")
    for _ in range(200):
        outer()
    names = [t.name for t in store.trajectories()]
    assert 50 < len(names) < 150
    assert set(names) == {"outer"}
    assert random.getstate() == state


def test_configure_changes_only_what_it_is_given(tmp_path, store):
    art.configure(store=tmp_path / "chosen")
    art.configure(sample=1)
    art.trajectory(lambda: None, name="chosen")()
    art.configure(store=None)
    art.trajectory(lambda: None, name="default")()
    assert [t.name for t in art.Store(tmp_path / "chosen").trajectories()] == ["chosen"]
    assert [t.name for t in store.trajectories()] == ["default"]


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (art.configure, "sample", 50),
        (art.configure, "redact", "x"),
        (art.configure, "store", 1),
        (art.trajectory, "reward", 1.0),
        (art.trajectory, "metadata", "x"),
    ],
)
def test_a_bad_option_is_named(function, name, value):
    with pytest.raises(art.ArtError, match=name):
        function(**{name: value})


@pytest.mark.parametrize(("code", "status"), [(0, "ok"), (None, "ok"), (1, "error")])
def test_a_main_function_that_exits(store, code, status):
    with pytest.raises(SystemExit), art.trajectory(name="main"):
        raise SystemExit(code)
    assert store.trajectories()[0].status == status
