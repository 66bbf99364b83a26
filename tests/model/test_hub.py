"""Downloads, from a local server that answers as the hub does."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from assay.artifact import read_manifest

COMMIT = "0123456789" * 4
REFUSALS = {
    "/gated": (401, "GatedRepo"),
    "/unknown": (404, "RepoNotFound"),
    "/nightly": (404, "RevisionNotFound"),
}
SCRIPT = """
import pathlib, sys
from assay.config import Model
from assay.errors import AssayError
from assay.stages.download import download
try:
    download(Model(source=sys.argv[1], revision=sys.argv[2]), pathlib.Path("source"))
except AssayError as error:
    sys.exit(f"refused: {error}")
"""


@pytest.fixture
def hub(builds_of, tmp_path):
    files = {
        path.name: path.read_bytes() for path in (builds_of("biased").root / "model").iterdir()
    }
    files |= {"pytorch_model.bin": b"pickle", "modeling.py": b"code"}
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
                body = files[path.rsplit("/", 1)[1]]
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

        def download(source, revision="main"):
            command = [sys.executable, "-c", SCRIPT, source, revision]
            done = subprocess.run(
                command, cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            return done.stderr, fetched

        yield download
        server.shutdown()


def test_a_download_is_pinned_linked_and_free_of_code(hub, tmp_path):
    errors, fetched = hub("a/tiny")
    assert "refused" not in errors
    assert read_manifest(tmp_path / "source")["revision"] == COMMIT
    shards = list((tmp_path / "source").glob("*.safetensors"))
    assert len(shards) > 1
    assert all(shard.resolve().is_relative_to(tmp_path / "cache") for shard in shards)
    assert not {"pytorch_model.bin", "modeling.py"} & set(fetched)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/gated"], "a/gated is gated. Accept its terms"),
        (["a/unknown"], "a/unknown is neither a folder nor a model on the hub"),
        (["a/tiny", "nightly"], "a/tiny has no revision 'nightly'"),
    ],
)
def test_each_refusal_has_its_own_remedy(hub, tmp_path, arguments, message):
    assert f"refused: {message}" in hub(*arguments)[0]
    assert not (tmp_path / "source").exists()
