"""The `art-train` command."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import tomllib
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from art_trace import ArtError
from art_train.commands import COMMANDS, Command
from art_train.flags import flag_name

# An abbreviation that works today would break when a later flag shares its start.
_STYLE: dict[str, Any] = {
    "formatter_class": argparse.RawDescriptionHelpFormatter,
    "allow_abbrev": False,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="art-train",
        description="Train an existing agent with reinforcement learning.",
        epilog=f"example:\n  art-train online {COMMANDS['online'].example}",
        **_STYLE,
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            prog=f"art-train {name}",
            usage=f"%(prog)s {command.usage}",
            epilog=f"example:\n  art-train {name} {command.example}",
            argument_default=argparse.SUPPRESS,
            **_STYLE,
        )
        _add_flags(subparser, command)
        subparser.add_argument("--config", metavar="FILE", help="a TOML file of flags' values")
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    for item in fields(command.settings):
        flag = item.metadata.get("flag")
        if flag is None:
            assert command.positional is not None
            metavar, help_text = command.positional
            parser.add_argument(item.name, nargs="?", metavar=metavar, help=help_text)
        elif flag.kind is bool:
            parser.add_argument(flag_name(item.name), action="store_true", help=flag.help)
        else:
            parser.add_argument(
                flag_name(item.name),
                dest=item.name,
                action="append" if flag.repeatable else "store",
                type=flag.kind,
                choices=flag.choices,
                metavar=flag.metavar,
                help=flag.help
                + ("" if item.default in (None, ()) else f" (default: {item.default})"),
            )


def _read_config(path: str, command: Command) -> dict[str, Any]:
    """Keys are the flags' names, with `-` or `_`."""
    try:
        with open(path, "rb") as file:
            data = file.read()
        values = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ArtError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ArtError(f"{path} is not valid TOML: {error}") from error
    names = {flag_name(item.name)[2:]: item.name for item in fields(command.settings)}
    names["json"] = "json"
    options = {}
    for key, value in values.items():
        if (name := names.get(key.replace("_", "-"))) is None:
            guess = "".join(f" Did you mean {m!r}?" for m in get_close_matches(key, names, n=1))
            raise ArtError(f"{path}: this command has no setting {key!r}.{guess}")
        options[name] = value
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command = COMMANDS[options.pop("subcommand")]
    # Unwind on either, so that child processes are stopped. A script's `&` leaves SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        if "config" in options:
            options = _read_config(options.pop("config"), command) | options
        as_json = options.pop("json", False)
        with redirect_stdout(sys.stderr):  # Libraries print, and stdout may be one JSON document.
            result = command.run(**options)
    except ArtError as error:
        print(f"art-train: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("art-train: interrupted", file=sys.stderr)
        return 130
    print(json.dumps(result) if as_json else command.report(result))
    return 1 if result.get("ok") is False else 0
