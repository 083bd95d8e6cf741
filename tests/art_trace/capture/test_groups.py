import pytest

import art_trace as art
from tests.art_trace.capture.agents import ask
from tests.provider import SUNNY


def test_the_default_group_is_the_function_and_its_arguments(store):
    @art.trajectory
    def agent(x, options=None, api_key=None):
        pass

    agent(1, {"a": 1, "b": {2, 3}})
    agent(options={"b": {3, 2}, "a": 1}, x=1, api_key="rotated")
    agent(2, {"a": 1, "b": {2, 3}})
    first, same, other = (t.group_id for t in store.trajectories())
    assert first == same != other


def test_the_first_request_stands_in_for_an_argument_with_no_stable_form(provider, store):
    @art.trajectory
    def agent(task):
        for text in task():
            ask(provider.url, text)

    for texts in ("ax", "ay", "bx", "", ""):
        agent(lambda texts=texts: texts)
    groups = [t.group_id for t in store.trajectories()]
    assert groups[0] == groups[1]
    assert len(set(groups)) == 4


@pytest.mark.parametrize(
    "group",
    [
        "q",
        lambda question: question,
        lambda self, question, n=0: question,
        lambda text, count: text,
        lambda **arguments: arguments["question"],
    ],
)
def test_group_takes_a_string_or_a_function_of_the_arguments(group, store):
    class Agent:
        @art.trajectory(group=group)
        def run(self, question, n=0):
            pass

    Agent().run("q")
    assert store.trajectories()[0].group_id == "q"


def test_a_group_function_that_raises_costs_a_warning(provider, store, warned):
    assert art.trajectory(group=lambda url: 1 / 0)(ask)(provider.url) == SUNNY
    assert store.trajectories()[0].group_id
    assert ["ZeroDivisionError" in message for message in warned()] == [True]
