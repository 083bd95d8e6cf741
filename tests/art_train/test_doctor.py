import json
from contextlib import nullcontext

from art_train import cli
from art_train.engines.torch.engine import TorchEngine


def verdicts(capfd):
    code = cli.main(["doctor", "--json", "--device", "cpu"])
    return code, {
        check["name"]: check["ok"] for check in json.loads(capfd.readouterr().out)["checks"]
    }


def test_a_sound_machine_passes(capfd):
    passed = dict.fromkeys(["versions", "model", "logprob agreement", "adapter swap"], True)
    assert verdicts(capfd) == (0, passed | {"sleep": None})


def test_an_engine_that_keeps_its_cache_across_an_update_is_caught(capfd, monkeypatch):
    monkeypatch.setattr(TorchEngine, "updating", lambda self: nullcontext())
    code, found = verdicts(capfd)
    assert (code, found["logprob agreement"], found["adapter swap"]) == (1, True, False)
