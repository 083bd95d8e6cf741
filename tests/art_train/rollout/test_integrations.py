"""Every agent of `integrations/` through a training step, in the frameworks' own environment."""

import pytest

import art_train
from tests.art_trace.proxy.support import NOWHERE, ROOT, Proxy
from tests.art_train import tiny
from tests.integrations.driver import AGENTS, APIS, NODE_AGENT, QUESTION, environment

pytestmark = pytest.mark.slow

PYTHON = ROOT / ".venv-integrations" / "bin" / "python"
REWARD = "def varied(t):\n    return sum(t.calls[0].logprobs)"


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    """The frameworks' prompts are long, and this tokenizer's tokens short."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture
def train_one_step(project, store, roomy_model, monkeypatch):
    for name, value in (environment(Proxy(NOWHERE)) | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    (project / "rewards.py").write_text(REWARD)

    def train(api, **agent):
        result = art_train.online(
            **agent,
            scenarios=[{"question": QUESTION, "stream": stream} for stream in (False, True)],
            reward="rewards.py:varied",
            model=roomy_model,
            steps=1,
            groups=2,
            rollouts=2,
            max_tokens=16,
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
