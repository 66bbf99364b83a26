"""A local server that answers as the hub does."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "0123456789" * 4
REFUSALS = {
    "/gated": (401, "GatedRepo"),
    "/unknown": (404, "RepoNotFound"),
    "/nightly": (404, "RevisionNotFound"),
}
_REFUSING = """
import sys
from assay.errors import AssayError
try:
    exec(sys.argv.pop(1))
except AssayError as error:
    sys.exit(f"refused: {error}")
"""


@contextmanager
def serving(files, tmp_path):
    """Yields a function that runs a script against it, and returns its errors and downloads."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.split("?")[0]
            status, code = next((v for k, v in REFUSALS.items() if k in path), (200, None))
            if "/tree/" in path:
                listing = [
                    {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for n, b in files.items()
                ]
                body = json.dumps(listing).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "a/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            else:
                body = files.get(name := path.split("/resolve/")[1].split("/", 1)[1], b"")
                if name not in files and not code:
                    status, code = 404, "EntryNotFound"
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()
            return body

        def do_GET(self):
            fetched.append(self.path.rsplit("/", 1)[1])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

        def run(script, *arguments):
            command = [sys.executable, "-c", _REFUSING, script, *map(str, arguments)]
            done = subprocess.run(
                command, cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            return done.stderr, fetched

        yield run
        server.shutdown()
