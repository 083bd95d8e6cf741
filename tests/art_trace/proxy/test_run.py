import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.art_trace.proxy.support import COMMAND, offline_environment, stored_bytes
from tests.provider import SUNNY, Provider

CALLS = """
import json, os, sys, urllib.request
import art_trace as art

@art.trajectory
def ask(url, text):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    urllib.request.urlopen(url, json.dumps(body).encode()).read()

ask(os.environ["OPENAI_BASE_URL"] + "/chat/completions", sys.stdin.read())
ask(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", "Something else")
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/rewards", b'{"reward": 0.5}')
print("done")
"""


def run(store, *arguments, **environment):
    command = [*COMMAND, "run", "--store", store.path, *arguments]
    env = offline_environment(ART_STORE=str(store.path), **environment)
    return subprocess.run(command, input="Hello", capture_output=True, text=True, env=env)


def test_a_program_is_one_trajectory(provider, store):
    arguments = ["--api-key", "hunter2", "--db-password=hunter2", "--store", "its own"]
    done = run(store, "--upstream", provider.url, "--", sys.executable, "-c", CALLS, *arguments)
    [t] = store.trajectories()
    assert (done.returncode, done.stdout) == (0, "done\n") and t.id in done.stderr
    assert (t.status, t.reward, t.output) == ("ok", 0.5, SUNNY)
    assert [(c.api, c.messages[0]["content"]) for c in t.calls] == [
        ("chat", "Hello"),
        ("messages", "Something else"),
    ]
    assert t.input["command"][-2:] == arguments[-2:]
    assert "hunter2" not in str(t) and b"hunter2" not in stored_bytes(store)


def test_without_an_upstream_each_sdk_goes_where_it_would_have(provider, store):
    with Provider() as anthropic:
        named = {"OPENAI_BASE_URL": provider.url, "ANTHROPIC_BASE_URL": anthropic.origin}
        assert run(store, "--", sys.executable, "-c", CALLS, **named).returncode == 0
    assert [seen.path for seen in provider.requests] == ["/v1/chat/completions"]
    assert [seen.path for seen in anthropic.requests] == ["/v1/messages"]


def test_failures_keep_their_exit_codes(store):
    assert run(store, "--", "sh", "-c", "exit 3").returncode == 3
    assert run(store, "--", "sh", "-c", "kill -9 $$").returncode == 128 + 9
    missing = run(store, "--", "no-such-program")
    assert missing.returncode == 127 and "Cannot run no-such-program" in missing.stderr
    assert "Name the program" in run(store, "--").stderr
    assert [(t.status, t.error) for t in store.trajectories()] == [
        ("error", "The program exited with code 3."),
        ("error", "The program was ended by signal 9."),
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_are_passed_on(store, number):
    command = [*COMMAND, "run", "--store", store.path, "--", "sh", "-c", "echo up; exec sleep 60"]
    options = {"stdout": subprocess.PIPE, "env": offline_environment(), "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == -number
    assert store.trajectories()[0].error == f"The program was ended by signal {number}."


def test_ctrl_c_at_a_terminal_arrives_once(store):
    program = (
        "import os, signal; wanted = {signal.SIGINT, signal.SIGUSR1};"
        "signal.pthread_sigmask(signal.SIG_BLOCK, wanted); print('up', flush=True);"
        "signal.sigwait(wanted); os.kill(os.getppid(), signal.SIGUSR1);"
        "os._exit(signal.sigwait(wanted))"
    )
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [*COMMAND, "run", "--store", store.path, "--", sys.executable, "-c", program]
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", login, *command], stdin=terminal, env=offline_environment()
    ) as process:
        assert os.read(keyboard, 100).startswith(b"up")
        os.write(keyboard, b"\x03")
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == signal.SIGUSR1


def test_a_header_on_the_command_line_is_masked_and_a_run_without_calls_warns(store, provider):
    script = ': -H "Authorization: Bearer gsk_A1b2C3d4E5f6" -H "Accept: text/plain"'
    command = [
        *COMMAND,
        "run",
        "--store",
        store.path,
        "--upstream",
        provider.url,
        "--",
        "sh",
        "-c",
        script,
    ]
    done = subprocess.run(command, env=offline_environment(), capture_output=True, text=True)
    assert "made no model call" in done.stderr
    assert b"gsk_A1b2" not in stored_bytes(store)
    assert "Accept: text/plain" in store.trajectories()[0].input["command"][2]
