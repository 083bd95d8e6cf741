"""The package as a user gets it: from a wheel or from git, far from the checkout."""

import json
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.art_train import tiny
from tests.art_train.conftest import AGENT_PREAMBLE, ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def environment(folder, *requirements):
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "-q"]
    run(*pip, *requirements, cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def base(wheel, tmp_path_factory):
    return environment(
        tmp_path_factory.mktemp("base"), "-c", ROOT / "constraints.txt", wheel, "openai"
    )


def test_the_base_install_has_no_torch_and_says_what_training_needs(base, tmp_path):
    absent = ("torch", "transformers", "litellm", "numpy", "art")
    script = f"from importlib.util import find_spec; print([n for n in {absent} if find_spec(n)])"
    assert run(base / "python", "-c", script, cwd=tmp_path) == "[]\n"
    assert not (base / "art").exists()
    done = subprocess.run(
        [base / "art-train", "doctor"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (
        done.returncode == 1 and "`train` extra" in done.stderr and "Traceback" not in done.stderr
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_a_users_own_agent_file(source, wheel, base, tmp_path):
    origin = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    trainer = environment(tmp_path / "env", "--no-deps", origin)
    # The dependencies are borrowed, to spare a second copy of torch. A folder named in a .pth file
    # has its own .pth files ignored, so the checkout's editable install stays out of reach.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = run(
        trainer / "python", "-c", "import art_train; print(art_train.__file__)", cwd=tmp_path
    )
    assert Path(where.strip()).is_relative_to(packages)

    (tmp_path / "mine.py").write_text(
        AGENT_PREAMBLE + "@art.trajectory\ndef agent(q):\n    return ask(q)"
    )
    (tmp_path / "tasks.csv").write_text("q\nhello\n")
    flags = ["--scenarios", "tasks.csv", "--reward", "mine.py:varied", "--steps", "1", "--json"]
    flags += ["--model", tiny.save_model(tmp_path / "model"), "--agent-python", base / "python"]
    result = json.loads(run(trainer / "art-train", "online", "mine.py:agent", *flags, cwd=tmp_path))
    assert result["updates"] == 1
    query = "SELECT count(token_ids) AS n FROM calls"
    assert json.loads(run(base / "art-trace", "sql", "--json", query, cwd=tmp_path)) == [{"n": 32}]
