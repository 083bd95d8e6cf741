"""A vLLM server: its control routes, and its life if we are the ones who start it."""

from __future__ import annotations

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_trace import ArtError
from art_train.engines.contract import EngineFault
from art_train.engines.vllm import supervisor
from art_train.engines.vllm.launch import Launch

_START_SECONDS = 1800
_CONTROL_SECONDS = 600
_HEALTH_SECONDS = 20
_MEMORY_WORDS = re.compile(r"out of memory|free memory|available memory|KV cache memory", re.I)
_FATAL_WORDS = "EngineCore encountered a fatal error"


class Server:
    """One that somebody else runs."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.headers = {"Content-Type": "application/json"}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(self) -> None:
        if not self.url.startswith(("http://", "https://")) or not self.is_healthy():
            raise ArtError(f"No vLLM server answers at {self.url}. Check --engine-url.")
        if key := os.environ.get("VLLM_API_KEY"):
            self.headers["Authorization"] = f"Bearer {key}"

    def stop(self) -> None:
        """It is not ours to stop."""

    def cause_of_death(self) -> str | None:
        """Its log is not ours to read."""
        return None

    def is_healthy(self) -> bool:
        try:
            self.get("/health", _HEALTH_SECONDS)
        except EngineFault:
            return False
        return True

    def get(self, route: str, timeout: float = _CONTROL_SECONDS) -> bytes:
        return self._request(route, None, timeout)

    def post(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        return self._request(route, json.dumps(body or {}).encode(), _CONTROL_SECONDS)

    def _request(self, route: str, data: bytes | None, timeout: float) -> bytes:
        try:
            request = urllib.request.Request(self.url + route, data, self.headers)
            with self._opener.open(request, timeout=timeout) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                detail = error.read(500).decode(errors="replace")
            raise EngineFault(f"vLLM answered {route} with {error.code}: {detail}") from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise EngineFault(f"vLLM did not answer {route}: {error}") from error


class ChildServer(Server):
    def __init__(self, launch: Launch, scratch: Path) -> None:
        super().__init__("")
        self._launch = launch
        self._scratch = scratch
        self._log = scratch / "vllm.log"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = self._launch.command(port)
        with open(self._log, "wb") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__, str(self._scratch), *command],
                env=self._launch.environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_healthy():
            if process.poll() is not None or time.monotonic() > deadline:
                raise ArtError(self._explain_failure())
            time.sleep(0.25)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError, subprocess.TimeoutExpired):
                process.communicate(b"alive", timeout=10)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def cause_of_death(self) -> str | None:
        # Earlier errors are those of single requests, which it survived.
        _, _, last_words = self._log.read_text(errors="replace").partition(_FATAL_WORDS)
        return next((error[:600] for error in _errors(last_words.splitlines())), None)

    def _explain_failure(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        errors = _errors(lines)
        # The first error is the cause; the later ones only say that the engine did not start.
        cause = next((e for e in errors if _MEMORY_WORDS.search(e)), None)
        if cause is not None:
            flag = "--cache-gb" if self._launch.memory is None else "--gpu-memory"
            advice = f"Lower {flag} if the device ran out, or raise it if the cache is too small."
        else:
            cause = errors[0] if errors else (lines or ["it printed nothing"])[-1]
            advice = "Check --vllm-python and --vllm-args, or use --engine torch."
        return f"vLLM did not start: {cause[:600]}\n{advice}"


def _errors(lines: list[str]) -> list[str]:
    """Warnings are left out, since some quote an error that has not happened."""
    found = (re.search(r"\b\w*(Error|error): .*", line) for line in lines if "WARNING " not in line)
    return [match[0] for match in found if match]
