import json

import pytest

from art_trace.cli import main
from art_trace.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ART_STORE", str(tmp_path / "store"))
    return Store()


@pytest.fixture
def report(store, capsys):
    """Runs a command that must succeed, and gives what it printed with --json."""

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert (status, printed.err) == (0, "")
        return json.loads(printed.out)

    return run


@pytest.fixture
def refusal(store, capsys):
    """Runs a command that must fail, and gives its one line."""

    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        printed = capsys.readouterr()
        [line] = printed.err.splitlines()
        assert printed.out == ""
        return line

    return run
