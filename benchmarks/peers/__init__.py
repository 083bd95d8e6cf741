"""The peers' pinned versions, each installed in an environment of its own."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(name: str, *, with_torch: bool = False) -> Path:
    """Return an interpreter with `<name>.txt` installed.

    That file lists every package, except what torch's build for this machine needs.
    """
    requirements = Path(__file__).with_name(f"{name}.txt")
    folder = ROOT / ".venv-peers" / name
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != requirements.read_text():
        print(f"Installing {name} into {folder.relative_to(ROOT)}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = ["install", "--quiet", "--disable-pip-version-check"]
        install += [] if with_torch else ["--no-deps"]
        command = [python, "-m", "pip", *install, "-r", requirements]
        subprocess.run(command, check=True, stdout=sys.stderr)
        stamp.write_text(requirements.read_text())
    return python
