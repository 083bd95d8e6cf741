"""The `art-train` command."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

from art_trace import ArtError
from art_train import api
from art_train.settings import EvalSettings, OnlineSettings, RolloutSettings, flag_name

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class _Command:
    summary: str
    example: str
    settings: type[RolloutSettings]
    run: Callable[..., dict[str, Any]]
    report: Callable[[dict[str, Any]], str]


def _report_online(result: dict[str, Any]) -> str:
    lines = [f"{result['updates']} updates in {result['steps']} steps, {result['seconds']:.0f}s."]
    if "eval_after" in result:
        lines.append(f"Evaluation: {result['eval_before']:.3f} → {result['eval_after']:.3f}")
    return "\n".join([*lines, f"Adapter: {result['adapter']}"])


def _report_eval(result: dict[str, Any]) -> str:
    from art_train.evaluation import Evaluation

    return str(Evaluation(**result))


_COMMANDS = {
    "online": _Command(
        "Train a LoRA adapter by GRPO on the agent's own rollouts.",
        f"agent.py:answer --scenarios train.jsonl --reward agent.py:score \\\n    --model {_MODEL}",
        OnlineSettings,
        api.online,
        _report_online,
    ),
    "eval": _Command(
        "Measure the agent's mean reward with a model, or with a run's adapter.",
        "agent.py:answer --scenarios eval.jsonl --reward agent.py:score --run first",
        EvalSettings,
        api.evaluate,
        _report_eval,
    ),
}


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later flag shares its start.
    style: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        prog="art-train",
        description="Train an existing agent with reinforcement learning.",
        epilog=f"example:\n  art-train online {_COMMANDS['online'].example}",
        **style,
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage="%(prog)s MOD:FN --scenarios FILE [options]",
            prog=f"art-train {name}",
            epilog=f"example:\n  art-train {name} {command.example}",
            argument_default=argparse.SUPPRESS,
            **style,
        )
        subparser.add_argument(
            "agent", nargs="?", metavar="MOD:FN", help="pkg.mod:fn or path/file.py:fn"
        )
        _add_flags(subparser, command.settings)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_flags(parser: argparse.ArgumentParser, settings: type[RolloutSettings]) -> None:
    for setting in fields(settings):
        if (flag := setting.metadata.get("flag")) is None:
            continue
        has_default = setting.default not in (None, MISSING, ())
        parser.add_argument(
            flag_name(setting.name),
            dest=setting.name,
            action="append" if flag.repeatable else "store",
            type=flag.kind,
            choices=flag.choices,
            metavar=flag.metavar,
            required=setting.default is MISSING,
            help=flag.help + (f" (default: {setting.default})" if has_default else ""),
        )


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command, as_json = _COMMANDS[options.pop("command")], options.pop("json", False)
    # Unwind on SIGTERM as on Ctrl-C, so that the workers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = command.run(**options)
    except ArtError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. A run keeps the adapter of its last finished step.", file=sys.stderr)
        return 130
    print(json.dumps(result) if as_json else command.report(result))
    return 0
