"""The documents of a data set on the hub. Only data files are fetched, so no code of it runs."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from assay.errors import AssayError
from assay.progress import note
from assay.sources.documents import Address, Document, read_documents
from assay.sources.hub import explained
from assay.sources.tables import READERS, suffix_of

_SHOWN = 8


class DataSet:
    def __init__(self, address: Address) -> None:
        self._address = address
        with explained(address.dataset, address.revision, "data set"):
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
            with explained(dataset, self.commit, "data set"):
                path = hf_hub_download(dataset, name, repo_type="dataset", revision=self.commit)
            yield from read_documents(Path(path), column, most)
