"""Downloads, from a local server that answers as ModelScope's client expects."""

import hashlib
import json
import logging
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import huggingface_hub.constants
import pytest

from assay.checkpoint.pin import download
from assay.config import ModelEntry
from assay.errors import AssayError, DownloadError, redact
from assay.records import SourceManifest
from assay.sources.hub import Source, fetch_config
from assay.sources.lineage import NotOnHubError

from hub import CODE, COMMIT, UNWANTED, files_of, holding

OLD = "abcdef0123" * 4
TOKEN = "5ec2e700-1111-2222-3333-444455556666"  # of the older kind, without a prefix


def fetch(model):
    """The folder with the model's own files, and the commit that they come from."""
    source = Source(model)
    source.fetch()
    return source.parts[0].folder, source.parts[0].commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append((url.path, self.headers))
        status, body = self.answer(url.path, query := dict(parse_qsl(url.query)))
        name = query.get("FilePath")
        if not isinstance(body, bytes):
            body = json.dumps({"Code": status, "Data": body}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if name in hub.cut else body)

    def answer(self, path, query):
        hub = self.server
        name, _, route = path.removeprefix("/api/v1/models/a/").partition("/")
        if name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 403, None
        if name == "broken":
            return 418, f"no service for {self.headers['Authorization'].split()[1]}".encode()
        if name == "portal":
            return 200, b"<html>Log in to this network</html>"
        if name not in ("tiny", "gated"):
            return 404, None
        if status := hub.failing.get(query.get("FilePath", route)):
            return status, None
        if route == "commits":
            commit = hub.revisions.get(query["Ref"])
            return 200, {"Commit": commit and [{"Id": commit}]}
        if not route:
            return 200, {"Name": name}
        if (files := hub.commits.get(query["Revision"])) is None:
            return 404, None
        if route == "repo":
            hub.fetched.append(name := query["FilePath"])
            return 200, hub.altered.get(name, files[name])
        listing = [
            {"Path": n, "Type": "blob", "Size": len(b), "Sha256": hashlib.sha256(b).hexdigest()}
            for n, b in files.items()
        ]
        return 200, {"Files": [*listing, {"Path": "LICENSES", "Type": "tree"}]}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(builds_of, tmp_path, monkeypatch):
    """The server. A look-up of any other address fails the test before anything is sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = files_of(builds_of("biased").root / "model") | CODE | UNWANTED
        server.commits = {COMMIT: server.files, OLD: server.files | {"README.md": b"old"}}
        server.revisions = {"master": COMMIT, "release/v1": OLD}
        server.requests, server.fetched, server.cut, server.altered = [], [], [], {}
        server.failing = {}

        def look_up(host, port, *arguments, real=socket.getaddrinfo, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"{host}:{port} is not the test's server")
            return real(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        for name in list(os.environ):
            if name.startswith("MODELSCOPE_") and name != "MODELSCOPE_DOWNLOAD_INTRA_CLOUD":
                monkeypatch.delenv(name)
        for name, value in {
            "ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HOME": str(tmp_path / "home"),
            "CACHE": str(tmp_path / "cache"),
            "API_MAX_RETRIES": "1",  # these two are read when the client is imported
            "DOWNLOAD_MAX_RETRIES": "1",
        }.items():
            monkeypatch.setenv(f"MODELSCOPE_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def model(source="a/tiny", **keys):
    return ModelEntry(source=source, hub="modelscope", **keys)


def go_down(hub):
    """The port stays the test's own, but refuses connections."""
    hub.shutdown()
    hub.socket.close()
    hub.socket = socket.socket()
    hub.server_bind()


def test_a_download_is_pinned_linked_and_free_of_code(hub, tmp_path):
    download(model(), tmp_path / "source")
    assert SourceManifest.read(tmp_path / "source").revision == COMMIT
    shards = list((tmp_path / "source").glob("*.safetensors"))
    assert len(shards) > 1
    assert all(shard.resolve().is_relative_to(tmp_path / "cache") for shard in shards)
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == len(shards)
    assert sorted(hub.fetched) == sorted(hub.files.keys() - CODE.keys() - UNWANTED.keys())


def test_nothing_about_the_machine_is_asked_or_kept(hub, tmp_path):
    fetch(model())
    assert all(path.startswith("/api/v1/models/a/tiny/") for path, _ in hub.requests)
    assert all(f"session_id/{'0' * 32};" in sent["User-Agent"] for _, sent in hub.requests)
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(("trusted", "code"), [(False, []), (True, ["modeling.py", "LICENSE.py"])])
def test_the_config_comes_alone_or_with_trusted_code(hub, trusted, code):
    fetch_config(model(trust_remote_code=trusted))
    assert hub.fetched == ["config.json", *code]


@pytest.mark.parametrize("revision", ["release/v1", OLD])
def test_a_revision_gives_its_own_files(hub, revision):
    fetch(model())
    folder, commit = fetch(model(revision=revision))
    assert (commit, (folder / "README.md").read_bytes()) == (OLD, b"old")


def test_a_branch_that_has_moved_is_followed(hub):
    fetch(model())
    hub.revisions["master"] = OLD
    assert fetch(model())[1] == OLD


def test_the_cache_of_an_older_client_is_left_alone(hub, tmp_path):
    (older := tmp_path / "cache/models/a/tiny").mkdir(parents=True)
    (older / "config.json").write_text("of no known commit")
    assert fetch(model())[1] == COMMIT
    assert files_of(older) == {"config.json": b"of no known commit"}


def test_pickled_weights_are_fetched_if_there_are_no_others(hub):
    del hub.files["model.safetensors.index.json"]
    fetch(model())
    assert [n for n in hub.fetched if n.endswith((".bin", "tensors"))] == ["pytorch_model.bin"]


def test_a_chosen_cache_serves_a_run_that_is_offline(hub, tmp_path, monkeypatch):
    found = fetch(model(cache="mine"))
    assert found[0].is_relative_to(tmp_path / "mine")
    assert not (tmp_path / "cache").exists()
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch(model(cache="mine")) == fetch(model(cache="mine", revision=COMMIT)) == found
    (found[0] / "tokenizer.json").unlink()
    for absent in (model(), model(cache="mine")):
        with pytest.raises(DownloadError, match="HF_HUB_OFFLINE is set"):
            fetch(absent)
    assert not hub.requests


def test_a_hub_that_is_down_leaves_what_is_cached(hub, capsys):
    found = fetch(model())
    go_down(hub)
    assert fetch(model()) == found
    assert "warning: ModelScope does not answer" in capsys.readouterr().out
    with pytest.raises(DownloadError, match=r"could not be downloaded .*refused.*_ENDPOINT"):
        fetch(model(revision="release/v1"))


@pytest.mark.parametrize(
    ("keys", "kind", "message"),
    [
        ({"source": "a/gated"}, AssayError, "a/gated is gated or private on ModelScope"),
        ({"source": "a/unknown"}, NotOnHubError, "neither a folder nor a model on ModelScope"),
        ({"source": "tiny"}, NotOnHubError, "neither a folder nor a model on ModelScope"),
        ({"revision": "main"}, AssayError, "a/tiny has no revision 'main'"),
        ({"revision": "f" * 40}, AssayError, "a/tiny has no revision 'ffff"),
        ({"source": "a/portal"}, DownloadError, "Check the network and MODELSCOPE_ENDPOINT"),
    ],
)
def test_each_refusal_has_its_own_remedy(hub, keys, kind, message):
    with pytest.raises(kind, match=message) as caught:
        fetch(model(**keys))
    assert caught.type is kind


def test_a_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(AssayError, match=r"pip install '\.\[modelscope\]'"):
        fetch_config(model())


def test_a_token_opens_a_gated_model_and_is_written_nowhere(
    hub, tmp_path, monkeypatch, caplog, capfd
):
    fetch_config(model())  # the client sets its logger up on import
    monkeypatch.setattr(logging.getLogger("modelscope_hub"), "propagate", True)
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", f"{TOKEN}\r\n")
    download(model("a/gated"), tmp_path / "source")
    with pytest.raises(DownloadError, match=r"no service for \*\*\*") as caught:
        fetch(model("a/broken"))
    assert TOKEN not in "".join([str(caught.value), caplog.text, *capfd.readouterr()])
    assert not holding(TOKEN, tmp_path)


def test_tokens_are_hidden_in_any_log():
    assert redact(f"ms-{TOKEN} m_session_id={TOKEN}; ms-swift") == "*** m_session_id=***; ms-swift"


def test_a_transfer_that_is_cut_short_is_refused_and_made_up_for(hub):
    hub.cut.append(shard := min(name for name in hub.files if name.startswith("model-")))
    with pytest.raises(DownloadError, match="the download of a/tiny was cut short"):
        fetch(model())
    hub.cut.clear()
    assert (fetch(model())[0] / shard).read_bytes() == hub.files[shard]
    assert hub.fetched.count("tokenizer.json") == 1


def test_a_file_that_is_shorter_than_listed_is_refused(hub):
    hub.altered["config.json"] = b"{"
    with pytest.raises(DownloadError, match=r"arrived truncated or damaged .*config\.json"):
        fetch(model())


def test_a_repository_that_is_not_whole_is_refused(hub):
    shard = min(name for name in hub.files if name.startswith("model-"))
    whole = hub.files.pop(shard)
    with pytest.raises(AssayError, match=f"a/tiny lacks {shard}, which its index lists"):
        fetch(model())
    hub.files[shard] = whole[:-100]
    with pytest.raises(AssayError, match=f"a/tiny has a truncated or damaged {shard}"):
        fetch(model())
    del hub.files["config.json"]
    with pytest.raises(AssayError, match=r"a/tiny has no config\.json"):
        fetch(model(cache="other"))


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("asked", ["commits", "repo/files", "chat_template.jinja"])
def test_a_busy_hub_leaves_no_source(hub, tmp_path, monkeypatch, asked, status):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.failing[asked] = status
    with pytest.raises(DownloadError):
        download(model(), tmp_path / "source")
    assert not (tmp_path / "source").exists()


def test_a_cache_without_the_licence_serves_offline(hub, monkeypatch, capsys):
    found = fetch(model())
    (found[0] / "LICENSE").unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch(model()) == found
    assert "warning: the cache lacks LICENSE" in capsys.readouterr().out


def test_templates_are_fetched_from_their_folder_and_nothing_from_above(hub):
    hub.files |= {"additional_chat_templates/tools.jinja": b"tools", "../LICENSE": b"outside"}
    assert (fetch(model())[0] / "additional_chat_templates/tools.jinja").read_bytes() == b"tools"
    assert "../LICENSE" not in hub.fetched
