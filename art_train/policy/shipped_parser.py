"""Reading replies with the response template that a model ships, through transformers."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from art_train.policy.parsing import ParsedReply, before_stop
from art_train.policy.request import Tool


@dataclass(frozen=True, kw_only=True)
class ShippedParser:
    """For formats such as XML arguments. These become JSON only once they are whole, so a stream
    gets the reply at its end."""

    tokenizer: Any
    prompt: str
    tools: list[Tool]
    stop: tuple[str, ...]

    def parse(self, text: str, *, final: bool) -> ParsedReply:
        if not final:
            return ParsedReply()
        text = before_stop(text, self.stop)
        try:
            message = self.tokenizer.parse_response(
                text, prefix=self.prompt, tools=self.tools or None
            )
            functions = [call["function"] for call in message.get("tool_calls") or []]
            calls = [
                (f["name"], json.dumps(f.get("arguments") or {}, ensure_ascii=False))
                for f in functions
            ]
        except Exception:  # A malformed call is the model's mistake, for the agent to see as text.
            return ParsedReply(content=text)
        known = {tool["function"]["name"] for tool in self.tools}
        if not known.issuperset(name for name, _ in calls):
            return ParsedReply(content=text)
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return ParsedReply(str(reasoning).strip(), str(message.get("content") or "").strip(), calls)
