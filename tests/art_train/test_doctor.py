import json
from contextlib import nullcontext

import pytest

from art_train import cli
from art_train.engines.torch.engine import TorchEngine


def verdicts(capfd, *flags):
    code = cli.main(["doctor", "--json", "--device", "cpu", *flags])
    return code, {
        check["name"]: check["ok"] for check in json.loads(capfd.readouterr().out)["checks"]
    }


@pytest.mark.parametrize("flags", [[], ["--load-in-4bit"]])
def test_a_sound_machine_passes(capfd, flags):
    passed = dict.fromkeys(["versions", "model", "logprob agreement", "adapter swap"], True)
    assert verdicts(capfd, *flags) == (0, passed | {"sleep": None})


def test_an_engine_that_keeps_its_cache_across_an_update_is_caught(capfd, monkeypatch):
    monkeypatch.setattr(TorchEngine, "updating", lambda self: nullcontext())
    code, found = verdicts(capfd)
    assert (code, found["logprob agreement"], found["adapter swap"]) == (1, True, False)
