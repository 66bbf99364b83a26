"""Downloads, from a local server that answers as the hub does."""

import io
import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoTokenizer

from assay.checkpoint import Checkpoint
from assay.records import SourceManifest

from as_brought import assert_logits, merge_beside, write_adapter
from hub import CODE, COMMIT, TOKEN, UNWANTED, files_of, holding, serving
from tiny import shared

SCRIPT = """
import pathlib
from assay.config import ModelEntry
from assay.checkpoint.pin import download
download(ModelEntry(source=sys.argv[1], revision=sys.argv[2]), pathlib.Path("source"))
"""


@pytest.fixture
def hub(builds_of, tmp_path):
    files = files_of(builds_of("biased").root / "model")
    with serving(files | CODE | UNWANTED, tmp_path) as run:
        yield lambda source, revision="main", **variables: run(
            SCRIPT, source, revision, **variables
        )


def test_a_download_is_pinned_linked_and_free_of_code(hub, tmp_path):
    errors, fetched = hub("a/tiny")
    assert "refused" not in errors
    assert SourceManifest.read(tmp_path / "source").revision == COMMIT
    shards = list((tmp_path / "source").glob("*.safetensors"))
    assert len(shards) > 1
    assert all(shard.resolve().is_relative_to(tmp_path / "cache") for shard in shards)
    assert not {*UNWANTED, "modeling.py", "LICENSE.py", "demo.py"} & set(fetched)


def test_trusted_code_comes_with_the_config_and_from_the_top_level_only(tmp_path):
    script = """
from assay.config import ModelEntry
from assay.sources.hub import fetch_config
fetch_config(ModelEntry(source="a/tiny", trust_remote_code=True))
"""
    with serving({"config.json": b"{}"} | CODE | UNWANTED, tmp_path) as run:
        fetched = {name for name in run(script)[1] if "." in name}
    assert fetched == {"config.json", "modeling.py", "LICENSE.py"}


def test_a_token_opens_a_gated_model_and_is_written_nowhere(hub, tmp_path):
    wrong = TOKEN.replace("Secret", "Wrong")
    refusal = hub("a/gated", HF_TOKEN=wrong)[0]
    assert "refused: a/gated is gated" in refusal
    assert wrong not in refusal
    assert TOKEN not in hub("a/gated", HF_TOKEN=TOKEN, HF_HUB_VERBOSITY="debug")[0]
    assert SourceManifest.read(tmp_path / "source").revision == COMMIT
    assert not holding(TOKEN, tmp_path) + holding(wrong, tmp_path)


def test_a_transfer_that_is_cut_short_is_refused_and_made_up_for(builds, tmp_path):
    cut = ["model.safetensors"]
    with serving(files_of(builds.root / "model"), tmp_path, cut) as run:
        assert "refused: the download of a/tiny was cut short" in run(SCRIPT, "a/tiny", "main")[0]
        assert not (tmp_path / "source").exists()
        cut.clear()
        assert run(SCRIPT, "a/tiny", "main")[1].count("tokenizer.json") == 1
    assert SourceManifest.read(tmp_path / "source").revision == COMMIT


def test_a_file_that_is_truncated_on_the_hub_is_named(builds, tmp_path):
    files = files_of(builds.root / "model")
    files["model.safetensors"] = files["model.safetensors"][:-100]
    with serving(files, tmp_path) as run:
        output = run(SCRIPT, "a/tiny", "main")[0]
    assert "refused: a/tiny has a truncated or damaged model.safetensors" in output
    assert not (tmp_path / "source").exists()


def test_a_repository_without_a_config_is_no_model(tmp_path):
    with serving({"tiny.gguf": b"weights"}, tmp_path) as run:
        assert "refused: a/tiny has no config.json" in run(SCRIPT, "a/tiny", "main")[0]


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


def test_auto_gptqs_file_is_found_from_its_own_settings(tmp_path):
    files = files_of(shared("checkpoints/llama-tiny-autogptq-4bit-perchannel"))
    config = json.loads(files["config.json"])
    del config["quantization_config"]
    with serving(files | {"config.json": json.dumps(config).encode()}, tmp_path) as run:
        assert "refused" not in run(SCRIPT, "a/tiny", "main")[0]
    assert len(Checkpoint(tmp_path / "source").packed) == 14


def test_pickled_weights_are_fetched_if_there_are_no_others(builds, tmp_path):
    files, buffer = files_of(builds.root / "model"), io.BytesIO()
    torch.save(safetensors.torch.load(files.pop("model.safetensors")), buffer)
    with serving(files | {"pytorch_model.bin": buffer.getvalue()}, tmp_path) as run:
        assert "refused" not in run(SCRIPT, "a/tiny", "main")[0]
    assert (tmp_path / "source" / "pytorch_model.bin").resolve().is_relative_to(tmp_path / "cache")


def test_a_chosen_cache_serves_a_run_that_is_offline(builds, tmp_path):
    script = SCRIPT.replace("revision=sys.argv[2]", "cache=sys.argv[2]")
    (tmp_path / "file").touch()
    with serving(files_of(builds.root / "model"), tmp_path) as run:
        assert "the cache file cannot be made" in run(script, "a/tiny", "file")[0]
        assert "HF_HUB_OFFLINE is set" in run(script, "a/tiny", "mine", HF_HUB_OFFLINE="1")[0]
        count = len(run(script, "a/tiny", "mine")[1])
        shutil.rmtree(tmp_path / "source")
        assert len(run(script, "a/tiny", "mine", HF_HUB_OFFLINE="1")[1]) == count
    assert SourceManifest.read(tmp_path / "source").revision == COMMIT
    assert (tmp_path / "source/model.safetensors").resolve().is_relative_to(tmp_path / "mine")


CONFIG = "adapter_config.json"
IN_TURN = """
import pathlib
from assay.config import ModelEntry
from assay.checkpoint.pin import download
for name in sys.argv[1:]:
    try:
        download(ModelEntry(source=f"a/{name}"), pathlib.Path(name))
    except AssayError as error:
        print(f"{name}: {type(error).__name__}: {error}")
"""


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_a_download_error_and_never_a_partial_source(builds, tmp_path, status):
    files = files_of(builds.root / "model") | {CONFIG: b"{}"}
    plain = files_of(builds.root / "model")
    failing = {
        "/listing/tree/": status,
        f"/template/resolve/{COMMIT}/chat_template.jinja": status,
        f"/adapter/resolve/{COMMIT}/adapter_config.json": status,
        "/config/resolve/main/config.json": status,
    }
    names = ["listing", "template", "adapter", "config"]
    # With all but the template in the cache, the client takes that folder for the whole model.
    cached = tmp_path / "cache/hub/models--a--listing/snapshots" / COMMIT
    shutil.copytree(builds.root / "model", cached, ignore=shutil.ignore_patterns("*.jinja"))
    with serving(plain, tmp_path, failing=failing, others={"a/adapter": files}) as run:
        output = run(IN_TURN, *names)[0]
        for name in names:
            assert f"{name}: DownloadError: a/{name} could not be downloaded" in output
            assert not (tmp_path / name).exists()
        failing.clear()
        run(IN_TURN, "listing")
    assert (tmp_path / "listing/chat_template.jinja").read_bytes() == plain["chat_template.jinja"]


def test_a_whole_cache_serves_while_the_hub_is_down(builds, tmp_path):
    failing = {}
    with serving(files_of(builds.root / "model"), tmp_path, failing=failing) as run:
        run(IN_TURN, "tiny")
        shutil.rmtree(tmp_path / "tiny")
        failing["/"] = 503
        assert "Error" not in run(IN_TURN, "tiny")[0]
    assert SourceManifest.read(tmp_path / "tiny").revision == COMMIT


def test_what_transformers_has_cached_serves_offline(builds_of, tmp_path):
    script = """
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained("a/tiny"), AutoTokenizer.from_pretrained("a/tiny")
"""
    files = files_of(builds_of("biased").root / "model") | {"README.md": b"A card."}
    with serving(files, tmp_path) as run:
        assert "README.md" not in run(script)[1]
        assert "Error" not in run(IN_TURN, "tiny", HF_HUB_OFFLINE="1")[0]
        assert (
            Checkpoint(tmp_path / "tiny").outline == Checkpoint(builds_of("biased").source).outline
        )
        assert (tmp_path / "tiny/chat_template.jinja").exists()
        next((tmp_path / "cache").rglob("model-00002*")).unlink()
        assert "tiny: DownloadError" in run(IN_TURN, "tiny", HF_HUB_OFFLINE="1")[0]


def test_what_an_offline_cache_may_lack(builds, tmp_path):
    script = """
from huggingface_hub import hf_hub_download, snapshot_download
snapshot_download("a/cut", ignore_patterns="*.jinja")
snapshot_download("a/spare", ignore_patterns="chat_template.json")
snapshot_download("a/needed", ignore_patterns="chat_template.json")
for name in sys.argv[1:]:
    hf_hub_download("a/unlisted", name)
"""
    files, template = files_of(builds.root / "model"), {"chat_template.json": b"{}"}
    plain = {name: content for name, content in files.items() if name != "chat_template.jinja"}
    others = {"a/spare": files | template, "a/needed": plain | template}
    with serving(files, tmp_path, others=others) as run:
        run(script, *plain)
        output = run(IN_TURN, "cut", "spare", "needed", "unlisted", HF_HUB_OFFLINE="1")[0]
    for name in ("cut", "needed"):
        assert f"{name}: DownloadError: a/{name} is not whole in the cache" in output
    assert (tmp_path / "spare/chat_template.jinja").exists()
    assert output.count("has no chat template") == 1
    assert "the cache has no chat template of a/unlisted, and no list" in output
    assert (tmp_path / "unlisted").exists()


def test_an_adapter_beside_merged_weights_takes_its_base_from_the_hub(builds, tmp_path):
    expected = write_adapter(base := builds.root / "model", tmp_path / "trained", named="a/base")
    merge_beside(base, tmp_path / "trained")
    failing, others = {"/a/base/": 503}, {"a/merged": files_of(tmp_path / "trained")}
    with serving(files_of(base), tmp_path, failing=failing, others=others) as run:
        assert "merged: DownloadError: the adapter's base: a/base" in run(IN_TURN, "merged")[0]
        failing.clear()
        run(IN_TURN, "merged")
    assert_logits(tmp_path / "merged", expected)


def test_adapters_and_what_is_no_model_on_the_hub(builds, tmp_path):
    base = files_of(builds.root / "model")
    expected = write_adapter(builds.root / "model", tmp_path / "trained", named="a/base")
    adapter = files_of(tmp_path / "trained")
    mlx = json.loads(base["config.json"]) | {"quantization": {"bits": 4, "group_size": 64}}
    orphan = adapter | {CONFIG: adapter[CONFIG].replace(b"a/base", b"a/unknown")}
    others = {
        "a/alone": adapter,
        "a/orphan": orphan,
        "a/moved": base | orphan,
        "a/beside": base | adapter | {"additional_chat_templates/tools.jinja": b"tools"},
        "a/gguf": {"config.json": b'{"model_type": "llama"}', "tiny.Q4_0.gguf": b"GGUF"},
        "a/trainer": {f"checkpoint-20/{name}": content for name, content in base.items()},
        "a/mlx": base | {"config.json": json.dumps(mlx).encode()},
    }
    script = f"{IN_TURN}download(ModelEntry(source='trained'), pathlib.Path('local'))"
    with serving(base, tmp_path, others=others) as run:
        output, fetched = run(IN_TURN, "gguf", "trainer", "mlx", "orphan")
        assert not [name for name in fetched if name.endswith((".safetensors", ".gguf"))]
        warned = run(script, "alone", "beside", "moved")[0]
    assert warned.count("the weights beside it") == 1
    assert "the adapter in a/moved is merged into the weights beside it" in warned
    assert "a/gguf has no safetensors, only GGUF files such as tiny.Q4_0.gguf" in output
    assert "a/trainer is a Trainer's output folder, with the checkpoints checkpoint-20" in output
    assert "is quantized with MLX" in output
    assert "the adapter's base: a/unknown is neither a folder nor a model" in output
    bases = dict.fromkeys(("alone", "beside", "local"), "a/base") | {"moved": "a/moved"}
    for name, named in bases.items():
        assert_logits(tmp_path / name, expected)
        assert SourceManifest.read(tmp_path / name).bases == [{"source": named, "revision": COMMIT}]
    assert AutoTokenizer.from_pretrained(tmp_path / "beside").chat_template["tools"] == "tools"
