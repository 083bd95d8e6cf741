"""Drawing the next token of each sequence."""

from __future__ import annotations

import torch
from torch import Tensor

from art_train.engines.torch.sequence import Sequence
from art_train.model.distribution import log_probabilities


def draw(logits: Tensor, sequences: list[Sequence]) -> list[tuple[int, float]]:
    """Return a (token, logprob) for each row of the [sequences, vocabulary] logits."""
    temperatures = [sequence.request.temperature for sequence in sequences]
    logprobs = log_probabilities(
        logits, [t or 1.0 for t in temperatures], [sequence.allowed for sequence in sequences]
    )
    if logprobs.device.type == "mps":
        logprobs = logprobs.cpu()  # MPS has no float64.
    if all(temperature == 0 for temperature in temperatures):
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        # One number from each sequence's own generator, so that batching cannot change a reply.
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
        draws = cumulative.new_tensor([[sequence.random.random()] for sequence in sequences])
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[-1] - 1)
        for row, temperature in enumerate(temperatures):
            if temperature == 0:
                tokens[row] = logprobs[row].argmax()
    chosen = logprobs.gather(1, tokens)[:, 0]
    if not chosen.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return list(zip(tokens[:, 0].tolist(), chosen.tolist(), strict=True))
