import os
import re
import socket
import subprocess
import sys

import pytest

import art_trace as art
from tests.art_trace.proxy.support import API_KEY, ROOT, offline_environment
from tests.provider import SUNNY

SERVE, RUN, TRAIN = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "proxy.md").read_text(), re.S)


def shell(script, folder, provider):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = offline_environment(OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=API_KEY, PATH=path)
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, art.Store(folder / ".art-trace")


def test_the_proxy_and_run_examples(provider, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    printed, store = shell(SERVE.replace("8800", port) + RUN, tmp_path, provider)
    assert printed.count(SUNNY) >= 3
    found = [(t.name, t.status, t.reward, t.messages[0]["content"]) for t in store.trajectories()]
    assert found == [("proxy", "ok", 1, "Hello"), ("sh", "ok", None, "Name a colour.")]


@pytest.mark.slow
def test_the_training_example(provider, tmp_path):
    from tests.art_train import tiny

    script = TRAIN.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.save_model(tmp_path / "m"))
    _, store = shell(RUN + script, tmp_path, provider)
    assert store.sql("SELECT trained_rollouts FROM steps") == [{"trained_rollouts": 8}]
    assert len(provider.requests) == 1
