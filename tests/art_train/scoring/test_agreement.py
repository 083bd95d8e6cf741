import enum
import json

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from art_train.scoring.agreement import agreement, is_free_text

PROPERTIES = {
    "limit": {"type": "integer", "default": 10},
    "version": {"type": "string"},
    "tags": {"type": "array", "uniqueItems": True},
}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": {"properties": PROPERTIES}}}
]
PROSE = "Your order left our warehouse on Monday and should be with you by the end of the week."


def calls(*arguments, name="find"):
    texts = [a if isinstance(a, str) else json.dumps(a) for a in arguments]
    made = [{"id": text, "function": {"name": name, "arguments": text}} for text in texts]
    return {"role": "assistant", "content": None, "tool_calls": made}


def says(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (calls('{"a":1,"b":2}'), calls('{ "b": 2.0, "a": 1e0 }')),
        (calls({"q": "Zürich  West "}), calls('{"q": "z\\u00fcrich west"}')),
        (calls({"limit": "5", "on": "true"}), calls({"limit": 5, "on": True})),
        (calls({"limit": 10, "x": None}), calls("")),
        (calls({"tags": ["b", "a"]}), calls({"tags": ["a", "b"]})),
        (calls(json.dumps('{"a": 1}')), calls({"a": 1})),
        (calls({"a": 1}, {"a": 2}), calls({"a": 2}, {"a": 1}) | {"content": "One moment."}),
        (calls({"a": 1}), says(None) | {"function_call": {"name": "find", "arguments": '{"a":1}'}}),
        (says('<think>Hm.</think>```json\n{"go": "north"}\n```'), says('{"go":"north"}')),
        (says("Billing."), says("billing")),
        (says("Soon."), says(PROSE)),
    ],
)
def test_equal_in_meaning(ours, theirs):
    assert agreement(ours, theirs, TOOLS) == 1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"version": "1.10"}, {"version": "1.1"}),
        ({"id": "007"}, {"id": 7}),
        ({"id": 10**30}, {"id": 10**30 + 1}),
        ({"on": True}, {"on": 1}),
        ({"limit": 0}, {}),
        ({"path": ["a", "b"]}, {"path": ["b", "a"]}),
        ({"code": "if x:\n  y"}, {"code": "if x:\ny"}),
        ({"a": 1, "extra": 2}, {"a": 1}),
        ('{"a": 1', {"a": 1}),
    ],
)
def test_other_arguments_earn_only_part(ours, theirs):
    assert 0.25 <= agreement(calls(ours), calls(theirs), TOOLS) <= 0.75


def test_nearer_misses_rank_higher():
    logged = calls({"q": "red wool hat", "limit": 3})
    ranked = [
        logged,
        calls({"q": "red hat", "limit": 3}),
        calls({"q": "boots", "limit": 3}),
        calls({"q": "boots", "limit": 4}),
        calls({"q": "red wool hat", "limit": 3}, name="delete"),
    ]
    scores = [agreement(reply, logged, TOOLS) for reply in ranked]
    assert scores == sorted(set(scores), reverse=True) and scores[-1] == 0
    assert agreement(calls({"a": 1}, {"a": 1}), calls({"a": 1})) == 0.5, "repeating does not pay"
    assert agreement(says(PROSE), logged) == agreement(logged, says(PROSE)) == 0
    assert agreement(says(" "), says(PROSE)) == 0
    assert is_free_text(says(PROSE)) and not is_free_text(says(json.dumps({"why": PROSE})))


class Verdict(enum.Enum):
    FULL = "refund in full"
    PART = "refund in part"
    NONE = "escalate"


class Decision(pydantic.BaseModel):
    verdict: Verdict = Verdict.NONE
    others: list[Verdict] | None = None
    version: str | None = None


class Ticket(pydantic.BaseModel):
    decision: Decision


def as_call(ours, theirs, schema):
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema}}]
    return agreement(calls(ours), calls(theirs), tools)


def as_answer(ours, theirs, schema):
    return agreement(says(json.dumps(ours)), says(json.dumps(theirs)), answer_schema=schema)


@pytest.mark.parametrize("score", [as_call, as_answer])
def test_a_pydantic_models_schema_counts_and_no_wrong_choice_is_nearer_than_another(score):
    def credit(ours, theirs):
        return score({"decision": ours}, {"decision": theirs}, Ticket.model_json_schema())

    for wrong in ("refund in part", "escalate"):
        assert credit({"verdict": wrong}, {"verdict": "refund in full"}) == 0.25
        assert credit({"others": [wrong]}, {"others": ["refund in full"]}) == 0.25
    assert credit({"verdict": "Refund in full"}, {"verdict": "refund in full"}) == 1
    assert credit({"verdict": "escalate"}, {}) == 1
    assert credit({"version": "1.10"}, {"version": "1.1"}) == 0.25
    assert credit({"version": "second draft"}, {"version": "first draft"}) > 0.25


@pytest.mark.parametrize("reply", ['"north east"', "North east."])
def test_a_bare_choice_is_the_same_with_or_without_quotes(reply):
    schema = {"type": "string", "enum": ["north east", "north west"]}
    assert agreement(says(reply), says("north east"), answer_schema=schema) == 1
    assert agreement(says(reply), says("north west"), answer_schema=schema) == 0.25


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from([*PROPERTIES]), inner),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(first=values, second=values)
def test_any_arguments_agree_with_themselves_and_stay_in_range(first, second):
    assert agreement(calls(first), calls(first), TOOLS) == 1
    assert 0.25 <= agreement(calls(first), calls(second), TOOLS) <= 1


@pytest.mark.parametrize("odd", ["[" * 100_000, "[" * 400 + "]" * 400, "1e" + "9" * 30, "9" * 5000])
def test_absurd_arguments_are_only_wrong(odd):
    assert agreement(calls(odd), calls({"a": 1})) == 0.25
