"""How an output takes its place under results/, and what becomes of the one that was there.

A job writes beside its output's path. Only when that is whole, and stamped with its key, do the
two change places. Of the earlier output, files that we wrote and that are unchanged are removed or
shelved. Every other file is the user's, and is kept.
"""

import hashlib
import json
import os
import shutil
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from assay import layout
from assay.artifact import CARD, is_editable, sha256
from assay.errors import AssayError
from assay.pipeline import Stage
from assay.progress import warn
from assay.records import MANIFEST, Manifest, Record, write_text
from assay.report.card import merged_card, split_card

TIMESTAMP = ".snakemake_timestamp"
_NEW_CARD = "README.new.md"
_HASHES = Path(".snakemake/hashes")
_REMEMBERED_FROM = 1 << 20  # bytes
_CLOCK_NS = 2 * 10**9  # the coarsest file systems count time in twos


class Stamp(NamedTuple):
    key: str  # of all that decides the result
    notes: str | None  # of the licences and names that go with it


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_hash(path: Path) -> str:
    """A large file is read once for each state of it. No program can set a file's ctime."""
    stat = path.stat()
    if stat.st_size < _REMEMBERED_FROM:
        return sha256(path)
    state = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    with suppress(OSError):
        return (_HASHES / digest(state)).read_text(encoding="ascii")
    is_at_rest = time.time_ns() - stat.st_ctime_ns > _CLOCK_NS
    found = sha256(path)
    if is_at_rest:
        with suppress(OSError):  # a dry run may not be allowed to write
            write_text(_HASHES / digest(state), found)
    return found


def staging(job: Stage) -> Path:
    """Where the job writes. A document is one file, which is replaced in one step."""
    return job.output if job.form == "document" else _beside(job.output, "new")


def sidecar(job: Stage) -> Path:
    """A document has no room for a key. Without this file, it is only written again."""
    return job.output.with_name(f".{job.output.name}.json")


def shelf(job: Stage, key: str) -> Path:
    return Path(layout.SHELF.format(model=job.model, key=f"{job.output.name}-{key}"))


def make_room(job: Stage) -> None:
    """For a document. What is in its place is ours by its hash, or if that is lost, by its look."""
    try:
        known = getattr(Record.read(sidecar(job)), "files", {})
    except AssayError:
        known = {}
    for path in filter(Path.is_file, job.products):
        is_ours = sha256(path) == known[path.name] if path.name in known else job.looks_ours(path)
        if not is_ours:
            set_aside(path)


def commit(job: Stage, stamp: Stamp | None) -> None:
    """Make what the job wrote its output. A table with failed rows has no stamp."""
    new, fields = staging(job), (stamp._asdict() if stamp else {}) | {"target": str(job.output)}
    if job.form == "document":
        files = {path.name: sha256(path) for path in job.products}
        Record.model_validate(fields | {"files": files}).write(sidecar(job))
    elif job.form == "record":
        Record.read(new).model_copy(update=fields).write(new)
        new.replace(job.output)
    else:
        manifest = Manifest.read(new)
        is_unlisted = (new / CARD).exists() and CARD not in manifest.files
        card = {"card": _without_figures(new / CARD)} if is_unlisted else {}
        manifest.model_copy(update=fields | card).write(new)
        settle(job)


def restore(job: Stage, key: str) -> None:
    """From the shelf."""
    shutil.rmtree(staging(job), ignore_errors=True)
    shutil.move(shelf(job, key), staging(job))
    settle(job)


def is_unsettled(job: Stage) -> bool:
    return job.form == "folder" and _beside(job.output, "old").exists()


def settle(job: Stage) -> None:
    """Put a stamped folder in its place. After a kill at any point, this goes on from there."""
    if job.form != "folder":
        return
    folder, new, old = job.output.resolve(), staging(job), _beside(job.output, "old")
    if is_stamped(new):
        if folder.exists() and old.exists():  # Snakemake makes the folder before each job
            _merge(job, folder, new)
        elif folder.exists():
            folder.rename(old)
        new.rename(folder)
    if old.exists():
        _merge(job, old, folder)


def is_stamped(folder: Path) -> bool:
    return (manifest := manifest_in(folder)) is not None and manifest.key is not None


def manifest_in(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder)
    except AssayError:
        return None


def own_files(folder: Path) -> list[Path]:
    """Those that we wrote and that are unchanged. The manifest, which tells, comes last."""
    if (manifest := manifest_in(folder)) is None:
        return [path for path in [folder / TIMESTAMP] if path.exists()]
    own = [
        path
        for name, listed in manifest.files.items()
        if (path := folder / name).is_symlink()  # which holds nothing itself
        or (path.is_file() and file_hash(path) == listed.sha256)
    ]
    if (folder / CARD).is_file() and _without_figures(folder / CARD) == manifest.card:
        own.append(folder / CARD)
    return [*own, *(path for path in (folder / TIMESTAMP, folder / MANIFEST) if path.exists())]


def set_aside(path: Path, was: Path | None = None) -> None:
    """Keep a file that is not ours, or has changed, and that is in the way of one that is."""
    was = was or path
    wanted = Path(layout.SET_ASIDE, was.relative_to(layout.RESULTS))
    names = (wanted.with_name(f"{wanted.name}.{n}") if n > 1 else wanted for n in count(1))
    free = next(name for name in names if not os.path.lexists(name))
    free.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, free)
    warn(f"{was} was not as llm-assay wrote it, so it is kept as {free}.")


def _merge(job: Stage, old: Path, folder: Path) -> None:
    """Move the user's files from `old` into `folder`, and shelve or remove the rest."""
    before, after, own = manifest_in(old), manifest_in(folder), own_files(old)
    was, now = (one.files if one else {} for one in (before, after))
    folder.mkdir(exist_ok=True)
    for path in sorted(set(old.iterdir()) - set(own)):
        name, ours = path.name, folder / path.name
        if name == CARD and before and before.card and ours.is_file() and path.is_file():
            _keep_card(path, before.card, ours, job.output)
        elif is_editable(name) and name in was and was[name] == now.get(name):
            path.replace(ours)  # ours has not changed, so the edit still holds
        elif name in was or os.path.lexists(ours):
            set_aside(path, job.output / name)
        elif name.startswith(".") or (before and job.takes_users_files):
            path.rename(ours)
        else:  # a consumer might read it, or it may be of the earlier build
            set_aside(path, job.output / name)
    if before and job.is_shelved and len(own) > len(was) and before.key != (after and after.key):
        # One without a key is of an earlier release, and could not be adopted.
        place = shelf(job, before.key or digest(before.model_dump()))
        place.parent.mkdir(exist_ok=True)
        shutil.rmtree(place, ignore_errors=True)
        shutil.move(old, place)
        return
    for path in own:
        path.unlink()
    old.rmdir()


def _keep_card(theirs: Path, was: str, ours: Path, place: Path) -> None:
    """An edited card stays, with what has changed in ours, and without the earlier figures."""
    before, figures, after = split_card(theirs)
    edited = before + (figures and split_card(ours)[1]) + after
    if (merged := merged_card(edited, was, _without_figures(ours))) is None:
        shutil.copyfile(ours, ours.with_name(_NEW_CARD))
        warn(f"{place / CARD} has your edits, and may be out of date. Ours is now {_NEW_CARD}.")
    write_text(ours, merged or edited)
    theirs.unlink()


def _without_figures(card: Path) -> str:
    before, _, after = split_card(card)
    return before + after


def _beside(output: Path, ending: str) -> Path:
    """On the same file system, even if the user has made `output` a link."""
    output = output.resolve()
    return output.with_name(f".{output.name}.{ending}")
