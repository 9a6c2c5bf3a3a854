"""An OpenAI-compatible chat endpoint on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from .mock_hub import Handler as HubHandler


def completion(content, finish_reason="stop"):
    message = {"role": "assistant", "content": content}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}, 200


class Handler(HubHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request := {"path": self.path, "headers": self.headers, **body})
        self.reply(*(self.server.faults.pop(0) if self.server.faults else self.server.respond(request)))


@contextmanager
def mock_endpoint(answer=None, faults=(), respond=None):
    """Yield a server with a `url` and its `requests`. It sends the `(body, status, headers)` in `faults` first.

    After them, `answer` gives the content for a question, or `respond` the body and status for a whole request.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.respond = respond or (lambda request: completion(answer(request["messages"][-1]["content"])))
        server.faults, server.requests = list(faults), []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
