"""The commands as Python functions. Each takes its flags as keywords and returns its JSON."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

from art_trace import ArtError
from art_train.settings import EvalSettings, OnlineSettings

P = ParamSpec("P")
S = TypeVar("S")
Result = dict[str, Any]

_TRAIN_EXTRA = ("torch", "transformers", "peft", "llguidance", "tqdm")


def _with_keywords_of(
    settings: Callable[P, S],
) -> Callable[[Callable[[S], Result]], Callable[P, Result]]:
    """Give a function of one settings object the signature of that object's constructor."""

    def decorate(function: Callable[[S], Result]) -> Callable[P, Result]:
        def command(*args: P.args, **keywords: P.kwargs) -> Result:
            if missing := [name for name in _TRAIN_EXTRA if find_spec(name) is None]:
                raise ArtError(
                    f"Training needs {', '.join(missing)}. Install art-trace with its `train` "
                    "extra: in a clone, pip install '.[train]'"
                )
            return function(settings(*args, **keywords))

        command.__name__ = command.__qualname__ = function.__name__
        command.__doc__ = function.__doc__
        vars(command)["__signature__"] = inspect.signature(settings).replace(
            return_annotation=Result
        )
        return command

    return decorate


@_with_keywords_of(OnlineSettings)
def online(settings: OnlineSettings) -> Result:
    """Train a LoRA adapter on the agent's own rollouts, as `art-train online` does."""
    from art_train.training import run_online

    return run_online(settings)


@_with_keywords_of(EvalSettings)
def evaluate(settings: EvalSettings) -> Result:
    """Measure the agent's mean reward with a model or a run, as `art-train eval` does."""
    from art_train.evaluation import run_evaluation

    return run_evaluation(settings)
