"""Artifacts: folders and tables that appear whole or not at all, and say how they were made."""

import csv
import hashlib
import io
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

from assay import __version__
from assay.config.text import name_of
from assay.errors import AssayError
from assay.records import MANIFEST, REBUILD, FileDigest, Manifest, Origin, partial_of, write_text

CARD = "README.md"  # a variant's is finished once it is measured, so its manifest leaves it out
BASE_CARD = "README.base.md"  # that of an adapter's base
GENAI_CONFIG = "genai_config.json"
TOKENIZER_MODULE = "tokenizer_module.json"  # ONNX Runtime GenAI's own settings for the tokenizer
SOURCE_CARD = "README.source.md"
BASE_CARDS = "README.base*.md"  # of an adapter's bases, which state licences of their own
LICENCES = ("*LICEN[CS]E*", "NOTICE*", "USE_POLICY*", BASE_CARDS)
# With their full-width forms, which East Asian spreadsheets take for the same signs.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def versions(distributions: Iterable[str]) -> dict[str, str]:
    return {"llm-assay": __version__} | dict(map(_installed, distributions))


def _installed(name: str) -> tuple[str, str]:
    """Each build of ONNX Runtime is a distribution of another name."""
    for build in ("-gpu", "-migraphx", "-rocm", "-directml") if name == "onnxruntime" else ():
        with suppress(metadata.PackageNotFoundError):
            return name + build, metadata.version(name + build)
    return name, metadata.version(name)


def origin(folder: Path) -> Origin:
    manifest = Manifest.read(folder)
    source, revision = manifest.source, manifest.revision
    return {"source": name_of(source) if revision is None else source, "revision": revision}


def copy_files(artifact: Path, folder: Path) -> None:
    """All but its manifest."""
    for name in Manifest.read(artifact).files:
        shutil.copyfile(artifact / name, folder / name)


def made_by(folder: Path) -> str:
    """The libraries that a script in another environment wrote `folder` with."""
    return (folder / "made_by.txt").read_text(encoding="utf-8").strip()


@contextmanager
def create(folder: Path, manifest: Manifest, libraries: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `folder`. `manifest` may change till then."""
    manifest.versions = versions(libraries)
    with _temporary(partial_of(folder)) as partial:
        yield partial
        manifest.files = {
            path.name: FileDigest(bytes=path.stat().st_size, sha256=sha256(path))
            for path in sorted(partial.iterdir())
            if (manifest.kind, path.name) != ("variant", CARD)
        }
        manifest.write(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)


def scratch(output: Path) -> AbstractContextManager[Path]:
    """A folder beside `output`."""
    return _temporary(output.with_name(f".{output.name}.scratch"))


@contextmanager
def _temporary(folder: Path) -> Iterator[Path]:
    """Its name is fixed, so the next try clears what a kill has left."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_note(name: str) -> bool:
    """Whether the file is for people, and only copied along."""
    is_read = name.endswith((".safetensors", ".bin", ".py"))
    return not is_read and any(fnmatchcase(name, p) for p in (CARD, SOURCE_CARD, *LICENCES))


def is_editable(name: str) -> bool:
    """Whether the file is for people or for other loaders, and so decides no result."""
    return is_note(name) or name in (GENAI_CONFIG, TOKENIZER_MODULE)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(folder: Path, hash_of: Callable[[Path], str] = sha256) -> None:
    """Refuse a folder whose files are not those that its manifest lists."""
    if not Manifest.is_intact(folder):
        raise _changed(folder / MANIFEST)
    for name, expected in Manifest.read(folder).files.items():
        if is_editable(name):
            continue
        path = folder / name
        if path.is_symlink() and not path.exists():
            raise AssayError(
                f"{path} is a link to a file that is gone. Copy the folder with cp -RL from where "
                "its links work, or run the workflow again, which rebuilds it."
            )
        is_whole = path.is_file() and path.stat().st_size == expected.bytes
        if not is_whole or hash_of(path) != expected.sha256:
            raise _changed(path)


def _changed(path: Path) -> AssayError:
    return AssayError(f"{path} is missing or has changed since it was written. {REBUILD}")


def link(target: Path, name: Path) -> None:
    """Make `target` appear as `name` without a second copy."""
    target, folder, project = target.resolve(), name.parent.resolve(), Path.cwd()
    moves_along = target.is_relative_to(project) and folder.is_relative_to(project)
    name.symlink_to(os.path.relpath(target, folder) if moves_along else target)


def write_csv(rows: Sequence[Mapping[str, object]], columns: Sequence[str], output: Path) -> None:
    """A table that is safe to open in a spreadsheet."""
    header = dict(zip(columns, columns, strict=True))
    write_text(output, "".join(_line(row, columns) for row in (header, *rows)))


def _line(row: Mapping[str, object], columns: Sequence[str]) -> str:
    # Some Pythons quote only the line breaks that are in the writer's terminator. So it has both,
    # or a carriage return in a cell would start a row with an unguarded cell.
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(_cell(row.get(name)) for name in columns)
    return text.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: object) -> object:
    if isinstance(value, float):
        return None if math.isnan(value) else f"{value:.5g}"
    if isinstance(value, str) and (
        value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(_FORMULA_SIGNS)
    ):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return value
