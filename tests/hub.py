"""A local server that answers as the hub does."""

import hashlib
import importlib
import io
import json
import logging
import os
import socket
import sys
import threading
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from huggingface_hub import close_session, constants, hf_api

from assay.errors import AssayError

COMMIT = "0123456789" * 4
TOKEN = "hf_" + "Secret" * 6  # opens a/gated
CODE = {"modeling.py": b"code", "LICENSE.py": b"terms", "examples/demo.py": b"demo"}
UNWANTED = {"pytorch_model.bin": b"pickle", "consolidated.safetensors": b"unlisted"}
REFUSALS = {
    "/gated": (401, "GatedRepo"),
    "/unknown": (404, "RepoNotFound"),
    "/nightly": (404, "RevisionNotFound"),
}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def holding(secret, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if secret.encode() in path.read_bytes()]


@contextmanager
def _client_of(server, tmp_path, variables):
    """The hub's client as a new process would have it. Yields what is printed and logged.

    A look-up of any other address fails the test before anything is sent.
    """

    def look_up(host, port, *arguments, real=socket.getaddrinfo, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"{host}:{port} is not the test's server")
        return real(host, port, *arguments, **options)

    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    output, logger = io.StringIO(), logging.getLogger("huggingface_hub")
    usual = logger.level
    with (
        mock.patch.dict(os.environ, environment | variables, clear=True),
        mock.patch.dict(vars(constants)),
        mock.patch.object(hf_api.api, "endpoint", environment["HF_ENDPOINT"]),
        mock.patch.object(logger, "handlers", [logging.StreamHandler(output)]),
        mock.patch.object(socket, "getaddrinfo", look_up),
        mock.patch("time.sleep"),  # between the client's retries
        chdir(tmp_path),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        importlib.reload(constants)  # which reads the environment
        logger.setLevel(variables.get("HF_HUB_VERBOSITY", "warning").upper())
        close_session()
        try:
            yield output
        finally:
            logger.setLevel(usual)
            close_session()


@contextmanager
def serving(files, tmp_path, cut=(), failing=None, others=None):
    """Yields a function that runs a script against it, and returns its output and downloads.

    The transfer of a file in `cut` ends halfway. `failing` has the status for each path that
    holds one of its keys. `others` has the files of further repositories, by name.
    """
    fetched, usual = [], files

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.split("?")[0]
            files = next((v for k, v in (others or {}).items() if f"/{k}/" in path), usual)
            status, code = next((v for k, v in REFUSALS.items() if k in path), (200, None))
            if code == "GatedRepo" and self.headers["Authorization"] == f"Bearer {TOKEN}":
                status, code = 200, None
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
            for part in filter(path.__contains__, failing or ()):
                status, code, body = failing[part], None, b"Try again later."
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()
            return body

        def do_GET(self):
            fetched.append(name := self.path.rsplit("/", 1)[1])
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2] if name in cut else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def run(script, *arguments, **variables):
            with _client_of(server, tmp_path, variables) as output:
                argv = ["script", *map(str, arguments)]
                with mock.patch.object(sys, "argv", argv):
                    try:
                        exec(script, {"sys": sys, "AssayError": AssayError})
                    except AssayError as error:
                        print(f"refused: {error}")
            return output.getvalue(), fetched

        yield run
        server.shutdown()
