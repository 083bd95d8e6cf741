import gzip
import subprocess
import tracemalloc

import pytest

from art_trace import cli
from art_trace.proxy.incoming import MAX_BODY_BYTES
from tests.art_trace.proxy.support import (
    API_KEY,
    CHAT,
    COMMAND,
    NOWHERE,
    offline_environment,
    proxy_in_process,
    statuses,
)
from tests.provider import Answer

TOKEN = "token-0123456789"
UPSTREAM = ["--upstream", f"{NOWHERE}/v1"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([*UPSTREAM, "--host", "0.0.0.0"], "--token"),
        ([*UPSTREAM, "--host", "::"], "--token"),
        ([*UPSTREAM, "--host", ""], "--token"),
        ([*UPSTREAM, "--token", ""], "not empty"),
        ([*UPSTREAM, "--port", "70000"], "--port"),
        ([*UPSTREAM, "--idle-timeout", "nan"], "above 0"),
        (["--upstream", "127.0.0.1:9/v1"], "must be a URL"),
        (["--upstream", "http://127.0.0.1:port/v1"], "must be a URL"),
        (["--upstream", "http://me:hunter2@127.0.0.1:9/v1"], "password"),
    ],
)
def test_bad_flags_are_refused_before_anything_listens(flags, words, capsys):
    assert cli.main(["proxy", *flags]) == 1
    said = capsys.readouterr().err
    assert words in said and "hunter2" not in said


def test_a_port_in_use_and_a_missing_litellm_are_explained(provider, store, tmp_path):
    (tmp_path / "litellm.py").write_text("raise ImportError")
    command = [*COMMAND, "proxy", *UPSTREAM, "--store", store.path]
    command += ["--port", str(provider.server_port)]
    for flags, words in [([], "Choose another --port"), (["--litellm"], "art-trace[litellm]")]:
        options = {"cwd": tmp_path, "env": offline_environment(), "text": True}
        done = subprocess.run([*command, *flags], capture_output=True, **options)
        [line] = done.stderr.splitlines()
        assert done.returncode == 1 and words in line


def test_web_pages_are_turned_away(proxy, provider):
    for headers in [
        {"Host": "elsewhere.invalid"},
        {"Host": "127.0.0.1.elsewhere.invalid"},
        {"Origin": "https://elsewhere.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ]:
        assert proxy.chat(headers=headers).status == 403
        assert proxy.send("/v1/rewards", {"trajectory_id": "a", "reward": 1}, headers).status == 403
    assert provider.requests == []
    for headers in [{"Host": "localhost:1"}, {"Host": "[::1]:1"}, {"Origin": proxy.origin}]:
        assert proxy.chat(headers=headers).status == 200


def test_the_token_is_required_and_never_goes_upstream(provider, store, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-proxys-own-key")
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with proxy_in_process(provider.url, store.path, token=TOKEN) as proxy:
        for headers in [{}, {"x-art-token": "wrong"}, {"Authorization": f"Bearer {TOKEN}\xe9"}]:
            for path in (CHAT, "/v1/rewards", "/v1/traces", "/v1/models"):
                assert proxy.send(path, {}, headers).status == 401
        assert proxy.send("/health", method="GET").json() == {"status": "ok"}
        assert provider.requests == []
        proxy.chat(headers={"x-art-token": TOKEN, "Authorization": f"Bearer {API_KEY}"})
        proxy.chat(headers={"Authorization": f"Bearer {TOKEN}", "Host": "proxy.invalid"})
        proxy.chat(headers={"x-api-key": TOKEN})
    keys = [seen.headers.get("authorization") for seen in provider.requests]
    assert keys == [f"Bearer {API_KEY}", "Bearer the-proxys-own-key", None]
    assert TOKEN not in str(provider.requests)


def test_malformed_requests_stop_at_the_proxy(proxy, provider, store):
    for path, body, headers, status in [
        (CHAT, b"{nope", {}, 400),
        (CHAT, b"", {}, 400),
        (CHAT, b"[]", {}, 400),
        (CHAT, b"\xff\xfe\xfd", {}, 400),
        ("/v1/responses", b"[" * 10**5, {}, 400),
        ("/v1/messages", b"not gzip", {"Content-Encoding": "gzip"}, 400),
        (CHAT, b"{}", {"x-art-trajectory": "two words"}, 400),
        (CHAT, b"{}", {"x-art-group": "g" * 300}, 400),
        (f"/t/{CHAT}", b"{}", {}, 400),
        ("/chat/completions", b"{}", {}, 404),
        ("/v1/%2e%2e/admin", b"{}", {}, 404),
        ("/v1/traces", b"{nope", {"Content-Type": "application/json"}, 400),
    ]:
        got = proxy.send(path, body, headers)
        assert (got.status, bool(got.json()["error"]["message"])) == (status, True), path
    assert provider.requests == store.trajectories() == []


def test_json_of_any_shape_is_the_upstreams_to_judge(proxy, store):
    odd = [None, 3, "\ud83d", [[]], {"a": {}}]
    for value in odd:
        echo = {"role": "assistant", "content": value, "tool_calls": [{"type": "x", "x": value}]}
        for path in (CHAT, "/v1/responses", "/v1/messages"):
            fields = ("model", "messages", "input", "tools", "previous_response_id", "system")
            assert proxy.send(path, dict.fromkeys(fields, value)).status == 200
        assert proxy.chat([echo, {"role": value, "content": [value]}]).status == 200
    assert store.sql("SELECT count(*) AS n FROM calls WHERE status = 'ok'") == [{"n": 4 * len(odd)}]


def test_a_header_that_is_not_utf8_does_no_harm(proxy, provider, store):
    provider.script.append(Answer("Hi.", headers={"x-place": "Z\xfcrich"}))
    assert proxy.chat(headers={"x-place": "Z\xfcrich", "x-art-group": "\xfc"}).status == 200
    assert statuses(store) == [["ok"]]


def test_bodies_over_the_limit_are_refused_in_bounded_memory(proxy, provider):
    megabyte = b" " * 2**20
    bomb = gzip.compress(megabyte) * 4096
    tracemalloc.start()
    try:
        # Refused on its header alone: none of the body is ever sent.
        assert proxy.send(CHAT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}).status == 413
        assert proxy.send(CHAT, (megabyte for _ in range(65))).status == 413
        for path in (CHAT, "/v1/traces", "/v1/rewards"):
            got = proxy.send(path, bomb, {"Content-Encoding": "gzip"})
            assert got.status == 413 and "64 MB" in got.json()["error"]["message"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * MAX_BODY_BYTES
    assert provider.requests == []
