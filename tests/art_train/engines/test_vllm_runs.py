"""Whole runs in which the trainer starts a real vLLM server, and in which things get killed."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import transformers

from art_train import cli
from tests.art_train.conftest import VLLM_PYTHON
from tests.waiting import assert_all_end, eventually

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

AGENT = """
    def agent(q):
        text = ask(q)
        if os.path.exists("long"):
            open("sampling", "w").close()
            schema = {"name": "s", "schema": {"type": "string", "minLength": 400, "maxLength": 400}}
            ask(q, max_tokens=300, response_format={"type": "json_schema", "json_schema": schema})
        while os.path.exists("hold") and (art.current().metadata["step"] > 2):
            open("held", "w").close()
            time.sleep(0.1)
        return text
"""


def servers(trainer):
    family = psutil.Process(trainer.pid).children(recursive=True)
    return [process for process in family if "vllm" in " ".join(process.cmdline()).lower()]


def test_a_run_survives_killing_vllm_and_then_the_trainer(
    write_agent, project, store, practice_model, vllm_url
):
    write_agent(AGENT)
    (project / "tasks.jsonl").write_text('{"q": "hi"}')
    command = [sys.executable, "-m", "art_train", "online", "agent.py:agent", "--json"]
    command += ["--scenarios", "tasks.jsonl", "--reward", "agent.py:varied", "--run", "r"]
    command += ["--model", practice_model, "--steps", "4", "--groups", "1", "--rollouts", "4"]
    child = ["--engine", "vllm", "--vllm-python", VLLM_PYTHON, "--cache-gb", "0.1"]
    for marker in ("long", "hold"):
        (project / marker).touch()

    with open("log", "w") as log, subprocess.Popen([*command, *child], stderr=log) as trainer:
        try:
            eventually(lambda: (project / "sampling").exists() or trainer.poll(), seconds=400)
            first = servers(trainer)
            core = next(process for process in first if "EngineCore" in " ".join(process.cmdline()))
            os.kill(core.pid, signal.SIGKILL)
            eventually(lambda: (project / "held").exists() or trainer.poll(), seconds=400)
            second = servers(trainer)
        finally:
            trainer.kill()
    assert "being started again" in (project / "log").read_text()
    assert second and not {p.pid for p in first} & {p.pid for p in second}
    assert_all_end((process.pid for process in first + second), seconds=120)

    for marker in ("long", "hold"):
        (project / marker).unlink()
    resumed = subprocess.run(
        [*command, "--engine-url", vllm_url], stdout=subprocess.PIPE, check=True
    )
    assert json.loads(resumed.stdout)["updates"] == 4
    steps = store.sql("SELECT * FROM steps ORDER BY step")
    assert [(row["step"], row["trained_rollouts"]) for row in steps] == [
        (n, 4) for n in (1, 2, 3, 4)
    ]
    assert max(row["logprob_gap"] for row in steps) < 1e-3
    trained = store.sql(
        "SELECT step, policy_version, c.status, finish_reason, len(token_ids) AS length, "
        "params ->> 'max_tokens' AS limit FROM verdicts JOIN calls c USING (trajectory_id)"
    )
    assert len(trained) == 2 * 8 + 2 * 4
    for call in trained:
        assert (call["policy_version"], call["status"]) == (call["step"] - 1, "ok")
        assert call["finish_reason"] == "stop" or call["length"] == int(call["limit"])


def test_doctor_passes_against_vllm(practice_model, vllm_url, capfd):
    assert cli.main(["doctor", "--model", practice_model, "--engine-url", vllm_url]) == 0
    assert "ok     adapter swap" in capfd.readouterr().out


def test_a_server_that_cannot_start_says_why(practice_model, capfd):
    arguments = ["doctor", "--model", practice_model, "--vllm-python", VLLM_PYTHON]
    assert cli.main([*arguments, "--vllm-args=--no-such-flag"]) == 1
    assert "unrecognized arguments: --no-such-flag" in capfd.readouterr().out


def test_a_server_with_other_weights_is_refused(practice_model, vllm_url, tmp_path, capfd):
    other = transformers.AutoModelForCausalLM.from_pretrained(practice_model)
    other.lm_head.weight.data.neg_()
    other.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(practice_model).save_pretrained(tmp_path)
    assert cli.main(["doctor", "--model", str(tmp_path), "--engine-url", vllm_url]) == 1
    assert "whose logprobs are not those of" in capfd.readouterr().out
