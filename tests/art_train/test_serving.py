import json
import re
import signal
import subprocess
import sys

import anthropic
import openai
import peft
import pytest

from art_train import cli
from tests.art_train.test_training import assert_sampled_by

HELLO = [{"role": "user", "content": "hi"}]


def test_a_run_is_served_over_all_three_apis_with_the_clients_settings(train, store):
    adapter = train("def agent(q):\n    return ask(q)", run="r", lr=0.02)["adapter"]
    command = [sys.executable, "-m", "art_train", "serve", "--run", "r", "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--token", "secret"], **pipes) as server:
        try:
            url = next(m[1] for line in server.stderr if (m := re.search(r"on (http\S+),", line)))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret")

            def chat(**options):
                reply = client.chat.completions.create(
                    model="any", messages=HELLO, max_tokens=8, **options
                )
                return reply.choices[0].message.content

            greedy = chat(temperature=0)
            assert chat(top_p=1e-6) == greedy != chat(seed=1) == chat(seed=1) != chat(seed=2)
            response = client.responses.create(
                model="any", input="hi", max_output_tokens=8, temperature=0
            )
            claude = anthropic.Anthropic(base_url=url, api_key="secret")
            message = claude.messages.create(
                model="any", messages=HELLO, max_tokens=8, extra_body={"top_k": 1}
            )
            assert response.output_text == message.content[0].text == greedy
            assert [model.id for model in client.models.list()] == ["r"]
            with pytest.raises(openai.BadRequestError, match="temperature"):
                chat(temperature=9)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        finally:
            server.send_signal(signal.SIGTERM)
        assert json.loads(server.communicate()[0]) == {"calls": 8}
    assert server.returncode == 0
    seeded = store.sql("SELECT * FROM calls WHERE (params ->> 'seed') IS NOT NULL")
    assert_sampled_by(peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval(), seeded)


def test_another_host_needs_a_token(project, capfd):
    assert cli.main(["serve", "--model", "unused", "--host", "0.0.0.0"]) == 1
    assert "--token" in capfd.readouterr().err
