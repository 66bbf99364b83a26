"""Finding the files of a model or a data set: in a folder, on Hugging Face or on ModelScope."""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import HfApi, get_cached_repo_tree, hf_hub_download, is_offline_mode
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from assay.artifact import is_note
from assay.config import ModelEntry
from assay.config.text import user_path
from assay.errors import AssayError, DownloadError, describe
from assay.progress import note, warn
from assay.sources import read_json, write_json
from assay.sources.documents import Address, Document, read_documents
from assay.sources.files import (
    CODE,
    COMPANIONS,
    PROCESSOR_TEMPLATE,
    TEMPLATES,
    chat_templates,
    entries,
    is_pickled,
    weight_files,
)
from assay.sources.lineage import ADAPTER_CONFIG, Listing, NotOnHubError, lineage
from assay.sources.quantization_config import IN_CONFIG, SETTINGS
from assay.sources.tables import READERS, suffix_of
from assay.sources.vocabulary import tokenizer_folder

# The hub's client has no types of its own for a transfer that ends early.
_CUT_SHORT = ("without sending complete message body", "Consistency check failed")
_SLOW_TOKENIZER = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
_TRANSFERS = 8  # at a time
_SHOWN = 8


@dataclass(frozen=True)
class _Repository:
    """A model's files at one commit.

    They are listed before any is asked for, so a failed request never passes for an absent file.
    """

    model: ModelEntry
    folder: Path  # named after the commit
    names: Collection[str]
    transfer: Callable[[list[str]], None]
    is_listed: bool = True  # else `names` are only those that another program has cached

    def get(self, patterns: Iterable[str]) -> None:
        """Fetch the files that match a pattern, if there are any."""
        patterns, code = list(patterns), [] if self.model.trust_remote_code else [CODE]
        wanted = [n for n in self.names if _matches(n, patterns) and not _matches(n, code)]
        missing = [name for name in wanted if not (self.folder / name).exists()]
        if not is_offline_mode():
            self.transfer(missing)
            return
        if not all(map(self._is_spare, missing)):
            raise DownloadError.offline(self.model.source)
        if notes := list(filter(is_note, missing)):
            warn(
                f"the cache lacks {', '.join(notes)} of {self.model.source}, as will its variants."
            )

    def _is_spare(self, name: str) -> bool:
        """transformers leaves these out of the cache where it has no need of them."""
        if name == PROCESSOR_TEMPLATE:
            return bool(chat_templates(self.folder))
        if name == SETTINGS:
            config = self.folder / "config.json"
            return config.exists() and bool(read_json(config).get(IN_CONFIG))
        if name in _SLOW_TOKENIZER:
            return (self.folder / "tokenizer.json").exists()
        return is_note(name) or _matches(name, [CODE])  # code that is needed fails on import


class Source:
    """A model's parts, from the outermost adapter to the base. At first only their configs."""

    def __init__(self, model: ModelEntry) -> None:
        self._model = model
        self._repositories: dict[ModelEntry, _Repository] = {}
        self.parts = list(lineage(model, self._listing))

    def fetch(self) -> None:
        for part in self.parts:
            if repository := self._repositories.get(part.model):
                _fill(repository, part.adapter)
        unlisted = [one.model.source for one in self._repositories.values() if not one.is_listed]
        if unlisted and not any(chat_templates(part.folder) for part in self.parts):
            warn(
                f"the cache has no chat template of {unlisted[0]}, and no list of its files. "
                "If it is a chat model, run once without HF_HUB_OFFLINE."
            )

    def fetch_tokenizer(self) -> None:
        for repository in self._repositories.values():
            repository.get(COMPANIONS)

    def _listing(self, model: ModelEntry) -> Listing:
        if model not in self._repositories:
            try:
                repository = (_modelscope if model.hub == "modelscope" else _hugging_face)(model)
            except AssayError as error:
                if model == self._model:
                    raise
                raise type(error)(
                    f"the adapter's base: {error} The model's key base names another."
                ) from None
            repository.get(["config.json", SETTINGS, ADAPTER_CONFIG, CODE])
            self._repositories[model] = repository
        return self._repositories[model].folder, self._repositories[model].names


def fetch_config(model: ModelEntry) -> Path:
    """The folder with the config of the model, or of an adapter's base. No weight is fetched."""
    return Source(model).parts[-1].folder


def fetch_tokenizer(model: ModelEntry) -> Path | None:
    """The folder with its tokenizer's files. No weight is fetched."""
    (source := Source(model)).fetch_tokenizer()
    return tokenizer_folder(part.folder for part in source.parts)


def _fill(repository: _Repository, adapter: str | None) -> None:
    folder = repository.folder
    repository.get([*COMPANIONS, *TEMPLATES])
    if adapter is None:
        forms = [name for name in entries(folder) if name in repository.names]
        if not forms and is_offline_mode():
            raise DownloadError.offline(repository.model.source)
        repository.get(forms[:1])
    repository.get(names := [adapter] if adapter else weight_files(folder))
    for name in names:
        if is_offline_mode() and not (folder / name).exists():
            raise DownloadError.offline(repository.model.source)
        _check_whole(repository.model, folder / name)


def _hugging_face(model: ModelEntry) -> _Repository:
    name = model.source
    get_one = partial(hf_hub_download, name, cache_dir=_cache(model))

    def transfer(files: list[str]) -> None:
        with _explained(name, model.revision), ThreadPoolExecutor(_TRANSFERS) as pool:
            list(pool.map(partial(get_one, revision=folder.name), files))

    with _explained(name, model.revision):
        if (found := _snapshot(partial(get_one, revision=model.revision))) is None:
            # It is no model. Its files say what it is, and none of them is fetched.
            names = HfApi().list_repo_files(name, revision=model.revision)
            return _Repository(model, Path(name), names, lambda _: None)
        if (listed := _listed(model, folder := found)) is not None:
            return _Repository(model, folder, listed, transfer)
        cached = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        return _Repository(model, folder, cached, transfer, is_listed=False)


def _snapshot(get_one: Callable[..., object]) -> Path | None:
    """The folder of the revision's commit. None if it has neither kind of config."""
    try:
        return Path(str(get_one("config.json"))).parent
    except hub_errors.RemoteEntryNotFoundError:
        with suppress(hub_errors.RemoteEntryNotFoundError):
            return Path(str(get_one(ADAPTER_CONFIG))).parent
        return None
    except hub_errors.LocalEntryNotFoundError:  # the hub gave no answer
        with suppress(hub_errors.LocalEntryNotFoundError):
            return Path(str(get_one(ADAPTER_CONFIG, local_files_only=True))).parent
        raise


def _listed(model: ModelEntry, folder: Path) -> list[str] | None:
    """A commit's files never change, so the hub's answer is kept, and serves while it is down.

    None if it is offline and no answer has been kept.
    """
    kept = folder.parent.parent / "listings" / f"{folder.name}.json"
    if kept.exists():
        return read_json(kept)["files"]
    if is_offline_mode():  # another program has filled the cache
        with suppress(hub_errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(model.source, revision=folder.name, cache_dir=_cache(model))
            return [file.path for file in tree]
        return None
    names = HfApi().list_repo_files(model.source, revision=folder.name)
    with suppress(OSError):  # a cache that several people share may be read-only
        kept.parent.mkdir(exist_ok=True)
        write_json(kept, {"files": names})
    return names


def _modelscope(model: ModelEntry) -> _Repository:
    if not find_spec("modelscope_hub"):
        raise AssayError(
            "hub: modelscope needs ModelScope's client, which is not installed. "
            "Run `pip install '.[modelscope]'` in llm-assay's folder."
        )
    from assay.sources.modelscope import Snapshot

    snapshot = Snapshot(model.source, model.revision, _cache(model), is_offline_mode())
    return _Repository(model, snapshot.folder, snapshot.files, snapshot.fetch)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """A `*` does not reach into folders."""
    return any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)


def _check_whole(model: ModelEntry, path: Path) -> None:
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


def _cache(model: ModelEntry) -> Path | None:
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


class DataSet:
    """Only its data files are fetched, so no code of it runs."""

    def __init__(self, address: Address) -> None:
        self._address = address
        with _explained(address.dataset, address.revision, "data set"):
            info = HfApi().dataset_info(address.dataset, revision=address.revision)
        self.commit = info.sha
        names = sorted(file.rfilename for file in info.siblings or ())
        data = [name for name in names if suffix_of(Path(name)) in (*READERS, ".txt")]
        patterns = (address.pattern, f"{address.pattern}/*")
        self.files = [name for name in data if any(fnmatchcase(name, p) for p in patterns)]
        if not address.pattern and len(data) == 1:
            self.files = data
        if not self.files:
            listed = ", ".join(data[:_SHOWN]) + (" and more" if data[_SHOWN:] else "")
            raise AssayError(
                f"the address names no data file of {address.dataset}, which has "
                f"{listed or 'none'}. End it with the path of one, where * matches anything."
            )

    def documents(self, column: str | None, most: int) -> Iterator[Document]:
        """A file is fetched only once those before it are used up."""
        dataset = self._address.dataset
        for name in self.files:
            note(f"fetching {name}")
            with _explained(dataset, self.commit, "data set"):
                path = hf_hub_download(dataset, name, repo_type="dataset", revision=self.commit)
            yield from read_documents(Path(path), column, most)


@contextmanager
def _explained(name: str, revision: str | None, kind: str = "model") -> Iterator[None]:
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
        raise NotOnHubError(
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
