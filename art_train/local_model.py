"""Putting a model together: weights, adapter and tokenizer, and then an engine and a policy."""

from __future__ import annotations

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
from art_train.settings import EngineSettings, LearnerSettings, ModelSettings

_LORA_ALPHA = 32
"""Held fixed, so that one learning rate suits any rank."""


@dataclass(frozen=True)
class LoadedModel:
    name: str
    adapter: Any
    """The PEFT model, or None for the base model alone."""
    network: Network
    vocabulary: Vocabulary
    template: ChatTemplate

    def describe(self) -> Iterator[str]:
        dtype = str(self.network.dtype).removeprefix("torch.")
        yield f"{self.name} on {self.network.device.type} in {dtype}."
        if self.template.uses_fallback:
            yield "Its chat template has no JSON tool calls, so tools use the fallback template."
        if self.network.cache_layout is None:
            yield "Its layers cannot run a prefix tree, so it uses plain rows, which is slower."


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    policy: Policy

    def describe(self) -> str:
        engine = self.engine
        return f"Engine: {engine.name}, with {engine.context_limit:,} tokens of context."


def load_model(name: str, saved: Path | None, settings: ModelSettings) -> LoadedModel:
    """Load `name` with the `saved` adapter. Without one, a training run gets a new adapter."""
    device = loading.choose_device(settings.device)
    tokenizer = loading.load_tokenizer(name)
    template = ChatTemplate(tokenizer)
    base = loading.load_base(name, device)
    adapter = None
    if saved is not None:
        adapter = loading.load_adapter(base, saved, trainable=isinstance(settings, LearnerSettings))
    elif isinstance(settings, LearnerSettings):
        adapter = loading.new_adapter(base, settings.lora_rank, _LORA_ALPHA, settings.seed)
    cpu_linear.accelerate(base)
    network = Network(base)

    configured = getattr(base.generation_config, "eos_token_id", None)
    others = configured if isinstance(configured, list) else [configured]
    end_tokens = [t for t in (template.end_token, *others, tokenizer.eos_token_id) if t is not None]
    vocabulary = Vocabulary(tokenizer, network.vocab_size, end_tokens)
    return LoadedModel(name, adapter, network, vocabulary, template)


@contextmanager
def sampling_from(
    model: LoadedModel, settings: EngineSettings, version: int = 0
) -> Iterator[Sampler]:
    """`version` is the number of updates behind the model's present weights."""
    engine = TorchEngine(
        model.network, model.vocabulary, cache_gb=settings.cache_gb, version=version
    )
    with closing(engine):
        policy = Policy(model.template, model.vocabulary, engine, max_tokens=settings.max_tokens)
        yield Sampler(engine, policy)


@contextmanager
def local_model(name: str, saved: Path | None, settings: EngineSettings) -> Iterator[Sampler]:
    """Sample from a model that is not being trained."""
    with sampling_from(load_model(name, saved, settings), settings) as sampler:
        yield sampler
