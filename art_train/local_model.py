"""Putting a model together: weights, adapter, tokenizer, engine and policy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_train.engines.contract import Engine
from art_train.engines.torch.engine import TorchEngine
from art_train.model import cpu_linear, loading
from art_train.model.network import Network
from art_train.policy.policy import Policy
from art_train.policy.template import ChatTemplate
from art_train.policy.vocabulary import Vocabulary
from art_train.settings import OnlineSettings, RolloutSettings

_LORA_ALPHA = 32
"""Held fixed, so that one learning rate suits any rank."""


@dataclass(frozen=True)
class LocalModel:
    name: str
    adapter: Any
    """The PEFT model, or None for the base model alone."""
    network: Network
    vocabulary: Vocabulary
    template: ChatTemplate
    engine: Engine
    policy: Policy

    def describe(self) -> Iterator[str]:
        dtype = str(self.network.dtype).removeprefix("torch.")
        context = f"{self.engine.context_limit:,} tokens of context"
        yield f"{self.name} on {self.network.device.type} in {dtype}, with {context}."
        if self.template.uses_fallback:
            yield "Its chat template has no JSON tool calls, so tools use the fallback template."
        if self.network.cache_layout is None:
            yield "Its layers cannot run a prefix tree, so it uses plain rows, which is slower."


@contextmanager
def local_model(name: str, saved: Path | None, settings: RolloutSettings) -> Iterator[LocalModel]:
    """Load `name` with the `saved` adapter. Without one, a training run gets a new adapter."""
    if os.path.isdir(name):
        name = os.path.abspath(name)  # The adapter records it, and is loaded from anywhere.
    device = loading.choose_device(settings.device)
    tokenizer = loading.load_tokenizer(name)
    template = ChatTemplate(tokenizer)
    base = loading.load_base(name, device)
    adapter = None
    if saved is not None:
        adapter = loading.load_adapter(base, saved, trainable=isinstance(settings, OnlineSettings))
    elif isinstance(settings, OnlineSettings):
        adapter = loading.new_adapter(base, settings.lora_rank, _LORA_ALPHA, settings.seed)
    cpu_linear.accelerate(base)
    network = Network(base)

    configured = getattr(base.generation_config, "eos_token_id", None)
    others = [
        *(configured if isinstance(configured, list) else [configured]),
        tokenizer.eos_token_id,
    ]
    end_tokens = [template.end_token, *(token for token in others if token is not None)]
    vocabulary = Vocabulary(tokenizer, network.vocab_size, end_tokens)
    with closing(TorchEngine(network, vocabulary, cache_gb=settings.cache_gb)) as engine:
        policy = Policy(template, vocabulary, engine, max_tokens=settings.max_tokens)
        yield LocalModel(name, adapter, network, vocabulary, template, engine, policy)
