"""Every agent of `integrations/` through a training step, in the frameworks' own environment."""

import pytest

import art_train
from tests.art_trace.proxy.support import NOWHERE, ROOT, Proxy
from tests.art_train import tiny
from tests.integrations.driver import AGENTS, APIS, NODE_AGENT, QUESTION, environment

pytestmark = pytest.mark.slow

PYTHON = ROOT / ".venv-integrations" / "bin" / "python"
REWARD = "def varied(t):\n    return sum(sum(call.logprobs) for call in t.calls)"


@pytest.fixture(scope="module")
def terse_model(tmp_path_factory):
    """Random, but with room for the frameworks' prompts, and inclined to end strings and replies.

    Several frameworks raise on a reply that was cut off, as they do with any provider.
    """
    folder = tmp_path_factory.mktemp("model")
    model, tokenizer = tiny.make_base(max_position_embeddings=8192), tiny.make_tokenizer()
    endings = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids('"')]
    # The first feature becomes a constant, which serves the head as a bias.
    model.get_input_embeddings().weight.data[:, 0] = 3.0
    model.lm_head.weight.data[:, 0] = 0.0
    model.lm_head.weight.data[endings, 0] = 0.7
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def train_one_step(project, store, terse_model, monkeypatch):
    for name, value in (environment(Proxy(NOWHERE)) | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    (project / "rewards.py").write_text(REWARD)

    def train(api, **agent):
        result = art_train.online(
            **agent,
            scenarios=[{"question": QUESTION, "stream": stream} for stream in (False, True)],
            reward="rewards.py:varied",
            model=terse_model,
            steps=1,
            groups=2,
            rollouts=2,
            max_tokens=200,
            cache_gb=0.05,
        )
        assert result["updates"] == 1
        trajectories = store.trajectories()
        assert [(t.status, t.error) for t in trajectories] == [("ok", None)] * 4
        calls = [call for trajectory in trajectories for call in trajectory.calls]
        for call in calls:
            assert (call.api, call.status, call.policy_version) == (api, "ok", 0)
            assert call.prompt_token_ids and len(call.token_ids) == len(call.logprobs) > 0
        [step] = store.sql("SELECT * FROM steps")
        assert step["trained_rollouts"] == 4 and step["logprob_gap"] < 1e-4
        return [bool(trajectory.calls[0].params.get("stream")) for trajectory in trajectories]

    return train


@pytest.mark.parametrize("script", APIS)
def test_a_python_agent(train_one_step, script):
    agent = f"{AGENTS / script}:answer"
    streamed = train_one_step(APIS[script], agent=agent, agent_python=PYTHON)
    assert sorted(streamed) == [False, False, True, True]


@pytest.mark.parametrize("flags", ["", "--stream"])
def test_the_node_agent(train_one_step, flags):
    assert train_one_step("chat", command=f"node '{NODE_AGENT}' {flags}") == [bool(flags)] * 4
