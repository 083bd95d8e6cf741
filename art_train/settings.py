"""Every setting, once: a field here is a flag of the command and a keyword of its function."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from art_trace import ArtError

Function = str | Callable[..., Any]
PathLike = str | os.PathLike[str]
Scenarios = PathLike | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    kind: type = str
    choices: tuple[str, ...] | None = None
    at_least: float | None = None
    above: float | None = None
    repeatable: bool = False

    def problem_with(self, value: Any) -> str | None:
        if self.choices is not None and value not in self.choices:
            return "one of " + ", ".join(self.choices)
        if self.kind is int and type(value) is not int:
            return "a whole number"
        if self.kind is float and not (isinstance(value, int | float) and math.isfinite(value)):
            return "a number"
        if self.at_least is not None and value < self.at_least:
            return f"at least {self.at_least:g}"
        if self.above is not None and value <= self.above:
            return f"above {self.above:g}"
        return None


def flag_name(field_name: str) -> str:
    # `from` is a keyword in Python.
    return "--from" if field_name == "from_run" else "--" + field_name.replace("_", "-")


def _setting(default: Any, help: str, metavar: str | None = None, **rules: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(help, metavar, **rules)})


def _count(default: int | None, help: str, at_least: int = 1) -> Any:
    return _setting(default, help, "N", kind=int, at_least=at_least)


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    agent: Function | None = field(default=None, kw_only=False)
    command: str | None = _setting(
        None, "train this program in place of MOD:FN; it reads the scenario on stdin", "CMD"
    )
    scenarios: Scenarios = _setting(MISSING, "a JSONL, JSON, CSV or Parquet file", "FILE")
    reward: Function | None = _setting(
        None, "scores a trajectory; not needed if the agent rewards itself", "MOD:FN"
    )
    model: PathLike | None = _setting(None, "a Hugging Face model id, or a folder", "M")
    store: PathLike | None = _setting(None, "default: $ART_STORE, else ./.art-trace", "DIR")
    policy: str | Sequence[str] = _setting(
        (),
        "a model name that the policy answers, if the agent uses several",
        "NAME",
        repeatable=True,
    )
    seed: int = _setting(0, "for sampling, scenario order and a new adapter", "N", kind=int)
    max_tokens: int = _count(512, "the longest reply, where the agent sets no limit")
    timeout: float = _setting(
        600.0, "for one rollout and its reward", "SECONDS", kind=float, above=0
    )
    workers: int | None = _count(None, "agent processes (default: half the cores, up to 8)")
    threads: int = _count(32, "rollouts at once in each worker; 1 if the agent is not thread-safe")
    agent_python: PathLike | None = _setting(None, "the interpreter that runs the agent", "PATH")
    engine: str = _setting("auto", "what samples replies", choices=("auto", "torch"))
    device: str = _setting("auto", "where the model runs", choices=("auto", "cpu", "cuda", "mps"))
    cache_gb: float = _setting(2.0, "the bound on the engine's KV cache", "GB", kind=float, above=0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, flag = getattr(self, setting.name), setting.metadata.get("flag")
            if flag is None or (value is None and setting.default is None):
                continue
            if expected := flag.problem_with(value):
                raise ArtError(f"{flag_name(setting.name)} must be {expected}, not {value!r}.")
        if (self.agent is None) == (self.command is None):
            raise ArtError("Give either the agent, as MOD:FN, or --command.")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(RolloutSettings):
    run: str | None = _setting(None, "evaluate this run's adapter, in place of --model", "NAME")
    temperature: float = _setting(0.0, "0 is greedy", "T", kind=float, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model is None) == (self.run is None):
            raise ArtError("Give either --model or --run.")


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(RolloutSettings):
    eval: Scenarios | None = _setting(None, "scenarios to evaluate before and after", "FILE")
    eval_every: int | None = _count(None, "also evaluate after every N steps")
    run: str | None = _setting(None, "default: the agent's name and the time", "NAME")
    from_run: str | None = _setting(None, "start from this run's model and adapter", "RUN")
    steps: int = _count(30, "updates to make")
    groups: int = _count(4, "scenarios in each step")
    rollouts: int = _count(8, "attempts at each scenario, which are compared", at_least=2)
    lr: float = _setting(2e-4, "AdamW's learning rate", "X", kind=float, at_least=0)
    temperature: float = _setting(
        1.0, "for training rollouts, whatever the agent asks", "T", kind=float, above=0
    )
    lora_rank: int = _count(8, "of a new adapter")
    token_budget: int = _count(1024, "tokens in one micro-batch; bounds the update's memory")
    on_error: str = _setting(
        "penalize", "for a failed rollout with no reward of its own", choices=("penalize", "drop")
    )
    error_penalty: float = _setting(
        1.0, "how far below its group's lowest reward it lands", "X", kind=float, at_least=0
    )
    patience: int = _count(5, "stop after this many steps in a row that train nothing")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None and self.from_run is None:
            raise ArtError("Give --model, or --from to start from another run.")
