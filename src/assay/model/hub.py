"""Finding a model's files: in a folder, on the Hugging Face hub or on ModelScope."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download
from safetensors import SafetensorError, safe_open

from assay.config import Model
from assay.config.text import user_path
from assay.errors import AssayError, describe
from assay.errors import DownloadError as DownloadError
from assay.model.files import CODE, COMPANIONS, entries, is_pickled, weight_files
from assay.model.packing import SETTINGS

Get = Callable[[list[str]], None]  # fetches the files that match a pattern, if there are any

# The hub's client has no types of its own for a transfer that ends early.
_CUT_SHORT = ("without sending complete message body", "Consistency check failed")


def fetch_config(model: Model) -> Path:
    """A folder with the model's `config.json`, and any quantization settings and trusted code."""
    return model.folder if model.is_local else _open(model)[0]


def fetch(model: Model) -> tuple[Path, str | None]:
    """The folder with the model's files, and the hub commit that they come from."""
    if model.is_local:
        return model.folder, None
    folder, get = _open(model)
    for entry in entries(folder):  # a model may have its weights in several forms
        get([*COMPANIONS, entry])
        if (folder / entry).exists():
            break
    get(names := weight_files(folder))
    for name in names:
        _check_whole(model, folder / name)
    return folder, folder.name


def _open(model: Model) -> tuple[Path, Get]:
    """The folder of the revision's commit, which is named after it, and a way to fill it."""
    ignored = ["*/*"] if model.trust_remote_code else ["*/*", CODE]
    folder, get = (_modelscope if model.hub == "modelscope" else _hugging_face)(model, ignored)
    if model.trust_remote_code:
        get([CODE])
    return folder, get


def _hugging_face(model: Model, ignored: list[str]) -> tuple[Path, Get]:
    name, cache = model.source, _cache(model)
    with explained(name, model.revision):
        get_one = partial(hf_hub_download, name, cache_dir=cache)
        try:
            folder = Path(get_one("config.json", revision=model.revision)).parent
        except hub_errors.RemoteEntryNotFoundError:
            raise _no_config(model) from None
        with suppress(hub_errors.EntryNotFoundError):
            get_one(SETTINGS, revision=folder.name)

    def get(patterns: list[str]) -> None:
        with explained(name, model.revision):
            snapshot_download(
                name,
                revision=folder.name,
                cache_dir=cache,
                allow_patterns=patterns,
                ignore_patterns=ignored,
            )

    return folder, get


def _modelscope(model: Model, ignored: list[str]) -> tuple[Path, Get]:
    if not find_spec("modelscope_hub"):
        raise AssayError(
            "hub: modelscope needs ModelScope's client, which is not installed. "
            "Run `pip install '.[modelscope]'` in llm-assay's folder."
        )
    from assay.model.modelscope import Snapshot

    snapshot = Snapshot(model.source, model.revision, _cache(model), is_offline_mode())

    def get(patterns: list[str]) -> None:
        snapshot.fetch(lambda name: _matches(name, patterns) and not _matches(name, ignored))

    get(["config.json", SETTINGS])
    if not (snapshot.folder / "config.json").exists():
        raise _no_config(model)
    return snapshot.folder, get


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _no_config(model: Model) -> AssayError:
    return AssayError(f"{model.source} has no config.json. Name a model in transformers' format.")


def _check_whole(model: Model, path: Path) -> None:
    """A file that was uploaded in part arrives without complaint, and again each time."""
    if not path.exists():
        raise AssayError(
            f"{model.source} lacks {path.name}, which its index lists. Name another revision."
        )
    if not is_pickled(path.name):
        try:
            safe_open(path, framework="np")
        except SafetensorError as error:
            raise AssayError(
                f"{model.source} has a truncated or damaged {path.name} ({error}). Delete "
                f"{path.resolve()} and run again; if it recurs, the hub's own copy is at fault: "
                "name another revision."
            ) from None


def _cache(model: Model) -> Path | None:
    if model.cache is None:
        return None
    folder = user_path(model.cache).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AssayError(
            f"the cache {model.cache} cannot be made ({error.strerror}). Name another folder."
        ) from None
    return folder


@contextmanager
def explained(name: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise AssayError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login` "
            "or set HF_TOKEN."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise AssayError(
            f"{name} has no revision {revision!r}. Name a branch, tag or commit."
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise AssayError(
            f"{name} is neither a folder nor a {kind} on the hub. Check the spelling; "
            f"for a private {kind}, run `hf auth login` or set HF_TOKEN."
        ) from None
    except (OSError, hub_errors.HTTPError) as error:  # type: ignore[attr-defined]
        if is_offline_mode():
            raise DownloadError.offline(name) from None
        reason = describe(error.__cause__ or error)
        if any(sign in describe(error) for sign in _CUT_SHORT):
            raise DownloadError.cut_short(name, reason.split(" This is usually")[0]) from None
        raise DownloadError(
            f"{name} could not be downloaded ({reason}). "
            "Check the name, the network and HF_ENDPOINT, then run again."
        ) from None
