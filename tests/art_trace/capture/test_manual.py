import re

import art_trace as art
from tests.art_trace.capture.agents import API_KEY, ROOT, run_script
from tests.provider import SUNNY


def test_the_manuals_code_runs_as_written(provider, store, tmp_path):
    manual = (ROOT / "docs" / "capture.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    env = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": API_KEY}
    done = run_script(tmp_path, source, env=env)
    assert done.stderr == ""
    assert SUNNY in done.stdout
    stored = [(t.name, t.reward, len(t.calls)) for t in store.trajectories()]
    assert stored == [("answer", None, 1), ("forecast", 1, 1), ("session", 1, 1)]
    [redacted] = art.Store(tmp_path / "runs").trajectories()
    assert redacted.input == {"question": "Send the forecast to [email]"}
