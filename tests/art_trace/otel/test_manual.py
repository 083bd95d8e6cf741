import json

from tests.art_trace.capture.agents import API_KEY, run_script
from tests.art_trace.formats.test_manual import code


def test_the_manuals_code_runs_as_written(provider, tmp_path):
    env = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": API_KEY}
    done = run_script(tmp_path, code("opentelemetry.md", "python"), env=env)
    spans = json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")
    assert [s["name"] for s in spans] == ["chat gpt-4o-mini", "invoke_agent answer", "request"]
    assert [s["parent_id"] for s in spans] == [*(s["context"]["span_id"] for s in spans[1:]), None]
    assert done.stderr == ""
