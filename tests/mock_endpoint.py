"""An OpenAI-compatible chat endpoint on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from .mock_hub import Handler as HubHandler


class Handler(HubHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **request})
        if self.server.faults:
            return self.reply(*self.server.faults.pop(0))
        content = self.server.answer(request["messages"][-1]["content"])
        self.reply({"choices": [{"index": 0, "message": {"role": "assistant", "content": content}}]})


@contextmanager
def mock_endpoint(answer, faults=()):
    """Yield a server with a `url` and its `requests`. It sends the `(body, status, headers)` in `faults` first."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.answer, server.faults, server.requests = answer, list(faults), []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
