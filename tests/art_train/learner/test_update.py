import pytest
import torch

from art_trace import ArtError
from art_train.learner.loss import clipped_loss
from art_train.learner.replies import SampledReply
from art_train.learner.update import Learner
from tests.art_train import tiny


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "held"),
    [
        (1.0, 2, -2.0, False),
        (1.5, 1, -1.28, True),
        (0.5, 1, -0.5, False),
        (0.5, -1, 0.8, True),
        (2.0, -1, 2.0, False),
        (9.0, -1, 3.0, True),
    ],
)
def test_clipped_loss(ratio, advantage, loss, held):
    logprobs = torch.tensor([ratio]).log().requires_grad_()
    losses, clipped = clipped_loss(logprobs, torch.zeros(1), torch.tensor([advantage]))
    losses.sum().backward()
    assert (losses.item(), clipped.item()) == (pytest.approx(loss), held)
    assert (logprobs.grad.item() == 0) == held


def test_an_absurd_ratio_has_no_gradient_rather_than_nan():
    logprobs = torch.zeros(2, requires_grad=True)
    clipped_loss(logprobs, torch.full((2,), -500.0), torch.tensor([1, -1]))[0].sum().backward()
    assert logprobs.grad.tolist() == [0, 0]


def test_gradient_under_a_grammar_is_that_of_the_masked_distribution():
    encode = tiny.make_tokenizer().convert_tokens_to_ids
    x, y, z = encode(["X", "Y", "Z"])
    stock, network = tiny.make_stock(), tiny.make_network()
    logits = stock(input_ids=torch.tensor([[5, 6, z]])).logits[0, -1]
    logprob = (logits[[x, y]] / 0.7).log_softmax(-1)[1]
    (-2.0 * logprob / 4).backward()

    reply = SampledReply(
        prompt=[5, 6],
        token_ids=[z, y, z, 1],
        logprobs=[0, logprob.item(), 0, 0],
        advantage=2.0,
        temperature=0.7,
        grammar='start: "Z" ("X" | "Y") "Z"',
    )
    metrics = Learner(network, tiny.vocabulary(), lr=0, token_budget=99).backward([reply])
    assert tiny.relative_error(tiny.gradient(network.model), tiny.gradient(stock)) < 1e-4
    assert metrics.loss == pytest.approx(-2.0)
    assert metrics.tokens_after_sharing == 3, "nothing after the last choice needs computing"


def test_running_out_of_memory_names_the_flag(monkeypatch):
    network = tiny.make_network()
    monkeypatch.setattr(network, "row", lambda tokens: torch.empty(2**50))
    reply = SampledReply(prompt=[5], token_ids=[6], logprobs=[-1.0], advantage=1.0)
    with pytest.raises(ArtError, match="Lower --token-budget"):
        Learner(network, tiny.vocabulary(), lr=0, token_budget=99).update([reply])
