"""Finding the user's functions from `MOD:FN`, inside a worker."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from art_trace import ArtError


def load_function(reference: str, role: str) -> Callable[..., Any]:
    """Import `pkg.mod:fn` or `path/file.py:fn`. `role` names it in errors."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise ArtError(f"Give the {role} as pkg.mod:fn or path/file.py:fn, not {reference!r}.")
    is_file = location.endswith(".py")
    if is_file and not Path(location).is_file():
        raise ArtError(f"Cannot import the {role} {reference}: there is no file {location}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = _import_file(Path(location)) if is_file else importlib.import_module(location)
    except BaseException as error:  # A script's sys.exit() counts too.
        hint = ""
        if isinstance(error, ModuleNotFoundError):
            hint = f"\nInstall it for {sys.executable}, or name another with --agent-python."
        raise ArtError(f"Cannot import the {role} {reference}: {describe(error)}{hint}") from error
    try:
        function: object = reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        found = f" It defines: {', '.join(defined)}." if defined else ""
        raise ArtError(f"{location} has no {role} named {name!r}.{found}") from None
    if not callable(function):
        raise ArtError(f"The {role} {reference} is a {type(function).__name__}, not a function.")
    return function


def describe(error: BaseException) -> str:
    """Say what was raised and at which line of the user's own code."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    libraries = (sys.prefix, sys.base_prefix)
    ours = tuple(
        f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("art_trace", "art_train")
    )
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(("<", *(f"{p}{os.sep}lib" for p in libraries), *ours)):
            return f"{text} (at {os.path.relpath(frame.filename)}:{frame.lineno})"
    return text


def _import_file(path: Path) -> ModuleType:
    """Import it as Python would, so that its own imports work and it is loaded only once."""
    path = path.resolve()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    for folder in map(str, (root, path.parent)):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    if all(part.isidentifier() for part in parts):
        top = sys.modules.get(parts[0])
        if top is None or str(getattr(top, "__file__", "")).startswith(f"{root / parts[0]}"):
            module = importlib.import_module(".".join(parts))
            if Path(module.__file__ or "").resolve() == path:
                return module
    # The natural name is taken (`email.py`) or is no name at all (`my-agent.py`).
    name = f"_art_user_{abs(hash(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
