"""The learner's unit: one sampled reply, under the exact prompt that produced it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from art_trace import Call


@dataclass(frozen=True, kw_only=True)
class SampledReply:
    prompt: list[int]
    token_ids: list[int]
    logprobs: list[float] | None
    """None if another model wrote it; the starting policy's then stand in."""
    advantage: float
    temperature: float = 1.0
    grammar: str | None = None


def sampled_replies(call: Call, advantage: float) -> Iterator[SampledReply]:
    """Yield each choice of a call that has token ids."""
    assert call.prompt_token_ids is not None and call.sampling is not None
    choices = [(call.token_ids, call.logprobs)]
    choices += [(choice.token_ids, choice.logprobs) for choice in call.other_choices]
    for token_ids, logprobs in choices:
        assert token_ids is not None
        yield SampledReply(
            prompt=call.prompt_token_ids,
            token_ids=token_ids,
            logprobs=logprobs,
            advantage=advantage,
            temperature=call.sampling["temperature"],
            grammar=call.sampling["grammar"],
        )
