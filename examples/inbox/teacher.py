"""A stand-in for a large hosted model. It is a script, and is often wrong on purpose."""

import json
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

ERROR_RATE = 0.25
"""For each of the two turns."""
PATTERNS = {"day": r"is on (\w+)", "room": r"in room (\w+)", "host": r"Host: (\w+)"}


def reply_to(messages, chance):
    question = messages[1]["content"]
    errs = chance.random() < ERROR_RATE
    if len(messages) == 2:
        *others, topic = question.partition(" meeting")[0].split()
        keyword = chance.choice([*others, "meeting", "email"]) if errs else topic
        function = {"name": "search_inbox", "arguments": json.dumps({"keyword": keyword})}
        call = {"id": f"call_{chance.getrandbits(32)}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}
    fact = chance.choice([name for name in PATTERNS if (f" {name} " in question) != errs])
    found = re.search(PATTERNS[fact], messages[3]["content"])
    return {
        "role": "assistant",
        "content": json.dumps({"answer": found[1] if found else "Unknown"}),
    }


@contextmanager
def serving(seed):
    """Yield the base URL of a chat-completions server on loopback."""
    chance = random.Random(seed)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = reply_to(request["messages"], chance)
            reason = "tool_calls" if "tool_calls" in message else "stop"
            choices = [{"index": 0, "message": message, "finish_reason": reason}]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"model": request["model"], "choices": choices}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()
