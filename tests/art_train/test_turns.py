"""`replay --method turns`, on logs of a model that picks a number."""

import json

import pytest

import art_train
from art_trace import ArtError, Call
from art_trace.core.records import TurnReward
from art_trace.store.journal import journal_for
from art_train import cli
from art_train.scoring.judge import Judge
from tests.art_train import tiny, traces
from tests.art_train.scoring.test_agreement import PROSE, TOOLS, calls

SCHEMA = {"name": "pick", "schema": {"enum": [1, 2, 3]}}
PICKS = {"response_format": {"type": "json_schema", "json_schema": SCHEMA}, "logit_bias": {"1": 1}}


@pytest.fixture
def turns(project, tiny_model):
    usual = {"model": tiny_model, "method": "turns", "holdout": 0, "groups": 2, "cache_gb": 0.01}
    return lambda **options: art_train.replay(**usual | {"lr": 0.01} | options)


def add_logs(store, count=4):
    """Each good log picks 2 twice. The bad one picks 3."""
    for number in range(count):
        log = traces.add(store, f"g{number}", "2", 1, params=PICKS)
        history = [{"role": "user", "content": f"Question g{number}?"}]
        history += [{"role": "assistant", "content": "2"}, {"role": "user", "content": "Again?"}]
        reply = {"role": "assistant", "content": "2"}
        journal_for(store.path).append(
            Call(trajectory_id=log, model="teacher", messages=history, reply=reply, params=PICKS)
        )
    return traces.add(store, "bad", "3", 0, params=PICKS)


def test_the_policy_learns_the_good_logs_and_stops_spending_samples_on_them(turns, store):
    bad = add_logs(store)
    result = turns(run="r", epochs=12, holdout=0.25, temperature=0.7)
    assert (result["turns"], result["held_out_turns"]) == (6, 2)
    assert result["turn_drops"] == {"below_threshold": 1}
    assert result["held_out_score_before"] < result["held_out_score_after"] == 1

    steps = [row["metrics"] for row in store.sql("SELECT metrics FROM steps ORDER BY step")]
    assert steps[0]["reward_mean"] < 0.8 < steps[-1]["reward_mean"]
    assert max(step.get("logprob_gap", 0) for step in steps) < 1e-4, "every sample is on-policy"
    assert all(step["trained_groups"] <= 2 and step["groups"] <= 8 for step in steps)
    assert sum(step["groups"] for step in steps) < 12 * 6, "settled turns are visited less"
    sizes = store.sql(
        "SELECT DISTINCT count(*) AS n FROM verdicts JOIN trajectories ON id = trajectory_id "
        "WHERE dropped = 'already_right' GROUP BY group_id"
    )
    assert sizes == [{"n": 2}]
    samples = store.trajectories("source = 'training'")
    assert all((t.reward == 1) == (t.output == "2") and len(t.calls) == 1 for t in samples)
    assert bad not in {t.metadata["logged_trajectory"] for t in samples}

    again = turns(dry_run=True)
    assert (again["turns"], again["drops"]["own_rollout"]) == (8, len(samples))


@pytest.mark.parametrize("field", ["response_format", "guided_choice"])
def test_wrong_choices_score_alike_whatever_words_they_share_with_the_log(turns, store, field):
    choices = ["a b", "a c", "d"]
    form = {"type": "json_schema", "json_schema": {"name": "pick", "schema": {"enum": choices}}}
    params = {field: form if field == "response_format" else choices}
    traces.add(store, "g", "a b", 1, params=params)
    turns(rollouts=32)
    rewards = {t.output.strip('"'): t.reward for t in store.trajectories("source = 'training'")}
    assert rewards == {"a b": 1, "a c": 0.25, "d": 0.25}


def test_a_function_scores_the_samples_and_a_resumed_run_takes_the_same_steps(turns, store):
    add_logs(store, 2)

    async def prefers_larger(t):
        assert t.metadata["logged_reply"]["content"] == "2" and t.input["q"] in ("g0", "g1")
        return {"size": int(t.messages[-1]["content"]), "flat": 0.5}

    options = {"reward": prefers_larger, "epochs": 3, "rollouts": 4, "lr": 0.001}
    whole = turns(run="whole", steps=3, **options)
    turns(run="parts", steps=1, **options)
    parts = turns(run="parts", steps=3, **options)
    assert whole["updates"] >= 2 and parts["sample_drops"] == whole["sample_drops"]
    assert tiny.relative_error(traces.weights(parts), traces.weights(whole)) < 1e-3
    (step,) = store.sql("SELECT metrics FROM steps WHERE run = 'whole' AND step = 1")
    terms = step["metrics"]["reward_terms"]
    assert terms == pytest.approx({"size": step["metrics"]["reward_mean"] - 0.5, "flat": 0.5})
    with pytest.raises(ArtError, match="began with other scoring"):
        turns(run="parts")
    with pytest.raises(ArtError, match=r"Nothing trained \(equal_rewards(.|\n)*never varies"):
        turns(reward=lambda t: 1.0, rollouts=4)


@pytest.mark.slow
def test_the_judge_ranks_the_samples(turns, store, monkeypatch):
    add_logs(store, 1)

    def prefers_one(self, messages, structured):
        attempts = messages[-1]["content"].split("<attempt id=")[1:]
        scores = [{"id": n, "score": float('"1"}' in a)} for n, a in enumerate(attempts, 1)]
        return json.dumps({"scores": scores})

    monkeypatch.setattr(Judge, "_ask", prefers_one)
    assert turns(judge="m", judge_url="http://127.0.0.1:9/v1", rollouts=16)["updates"] == 1
    rows = store.sql(
        "SELECT output, advantage FROM verdicts JOIN trajectories ON id = trajectory_id "
        "WHERE dropped IS NULL"
    )
    assert rows and all((row["advantage"] > 0) == (row["output"] == "1") for row in rows)


def test_a_dry_run_says_why_turns_cannot_teach(turns, store, tiny_model, capfd):
    traces.add(store, "call", "", 1, tools=TOOLS)
    for name, fields in {
        "teaches": {"tools": TOOLS},
        "unlisted": {},
        "cut": {"tools": TOOLS, "finish_reason": "length"},
        "refused": {"tools": TOOLS, "params": {"tool_choice": "whichever"}},
        "punished": {"tools": TOOLS, "id": "f" * 32},
    }.items():
        log = traces.add(store, name, "unused", 1, **fields | {"status": "ok"})
        (call,) = store.trajectories(f"id = '{log}'")[0].calls
        call.reply = calls({"q": "hat"})
        journal_for(store.path).append(call)
    punishment = TurnReward(trajectory_id=log, call_id="f" * 32, value=-1.0, source="user")
    journal_for(store.path).append(punishment)
    traces.add(store, "knows when to answer", PROSE, 1, tools=TOOLS)
    traces.add(store, "chat", PROSE, 1)
    traces.add(store, "long", "yes", 1, question="#" * 2000)
    traces.add(store, "poor", "no", 0)
    traces.add(store, "crashed", "no", status="error")

    command = ["replay", "--model", tiny_model, "--method", "turns", "--dry-run", "--json"]
    assert cli.main(command) == 0
    out, err = capfd.readouterr()
    by_agreement = ["tool_not_offered", "truncated", "free_text"]
    always = ["unsupported_request", "bad_turn", "no_content", "context_overflow"]
    always += ["below_threshold", "agent_error"]
    assert json.loads(out)["turn_drops"] == dict.fromkeys(by_agreement + always, 1)
    assert "2 logged turns can teach" in err and not (store.path / "runs").exists()
    assert turns(dry_run=True, reward=len)["turns"] == 2 + len(by_agreement)
    with pytest.raises(ArtError, match="Score it with --reward or --judge"):
        turns(where="group_id = 'chat'")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "sft", "reward": "a:b"}, "--reward needs --method turns. To score"),
        ({"method": "grpo", "cache_gb": 2.0, "engine": "vllm"}, "--engine needs --method turns"),
        ({"reward": "a:b", "judge": "m"}, "--reward or --judge"),
        ({"reward": "missing.py:f"}, "there is no file missing.py"),
    ],
)
def test_mistakes_are_named(turns, store, options, words):
    traces.add(store, "g", "2", 1)
    with pytest.raises(ArtError, match=words):
        turns(**{"cache_gb": 2.0} | options)
