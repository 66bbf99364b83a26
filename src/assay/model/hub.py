"""Finding a model's files, in a folder or on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, snapshot_download

from assay.config import Model
from assay.errors import AssayError, describe
from assay.model.architecture import read_architecture
from assay.model.files import COMPANIONS, INDEX, SINGLE, weight_files


class DownloadError(AssayError):
    """The hub did not deliver. Unlike a wrong name, that may pass."""


def fetch_config(model: Model) -> Path:
    """A folder that holds the model's `config.json`."""
    if model.is_local:
        return model.folder
    with _explained(model):
        return Path(hf_hub_download(model.source, "config.json", revision=model.revision)).parent


def fetch(model: Model) -> tuple[Path, str | None]:
    """The folder with the model's files, and the hub commit that they come from."""
    folder = fetch_config(model)
    read_architecture(folder)  # an unsupported model is refused before its weights are fetched
    if model.is_local:
        return folder, None
    commit = folder.name
    with _explained(model):
        snapshot_download(
            model.source, revision=commit, allow_patterns=[*COMPANIONS, INDEX, SINGLE]
        )
        snapshot_download(model.source, revision=commit, allow_patterns=weight_files(folder))
    return folder, commit


@contextmanager
def _explained(model: Model) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise AssayError(
            f"{model.source} is gated. Accept its terms on the hub, then run `hf auth login` "
            "or set HF_TOKEN."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise AssayError(
            f"{model.source} has no revision {model.revision!r}. Name a branch, tag or commit."
        ) from None
    except hub_errors.RepositoryNotFoundError:
        raise AssayError(
            f"{model.source} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except (OSError, hub_errors.HTTPError) as error:  # type: ignore[attr-defined]
        raise DownloadError(
            f"{model.source} could not be downloaded ({describe(error.__cause__ or error)}). "
            "Check the name, the network and HF_ENDPOINT, then run again."
        ) from None
