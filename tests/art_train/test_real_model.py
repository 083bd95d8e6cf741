"""The inbox example on the real SmolLM2, which is downloaded on first use."""

import re
import subprocess
import sys

import peft
import pytest
import torch

from tests.art_train import tiny
from tests.art_train.conftest import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT = """
    schema = {"name": "s", "schema": {"properties": {"city": {"type": "string", "maxLength": 12}}}}
    def agent(q):
        form = {"type": "json_schema", "json_schema": schema}
        chosen = ask(q, max_tokens=20, response_format=form)
        return ask(f"Tell me about {chosen}", max_tokens=8)
"""


def test_sampler_learner_and_stock_peft_agree(train, store):
    scenarios = [{"q": "Name a city."}]
    result = train(
        AGENT, scenarios, model=MODEL, steps=2, temperature=0.7, eval=scenarios, cache_gb=0.2
    )
    gaps = [row["logprob_gap"] for row in store.sql("SELECT logprob_gap FROM steps")]
    assert len(gaps) == 2 and max(gaps) < 1e-3

    stock = peft.AutoPeftModelForCausalLM.from_pretrained(result["adapter"], dtype=torch.float32)
    call = store.trajectories()[-1].calls[-1]
    assert call.policy_version == 2

    def distance():
        logprobs = tiny.stock_logprobs(stock, call.prompt_token_ids, call.token_ids)
        return (logprobs - torch.tensor(call.logprobs)).abs().max().item()

    print(f"largest gaps: learner {max(gaps):.1e}, stock PEFT {distance():.1e}")
    assert distance() < 1e-3
    with stock.disable_adapter():
        assert distance() > 1e-2


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_demo_learns(project):
    demo = [sys.executable, ROOT / "examples" / "inbox" / "demo.py", "--steps", "12"]
    out = subprocess.run(demo, stdout=subprocess.PIPE, text=True, check=True).stdout
    before, after = map(int, re.search(r"accuracy: (\d+)% → (\d+)%", out).groups())
    assert before < 40 and after >= before + 50, "half of the demo's steps bring most of its gain"
    assert "Before training" in out and "After training" in out and "Adapter: " in out
