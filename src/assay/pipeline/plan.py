"""Which jobs are due. That follows from the config and from what is on disk, and from no file time.

A job's key is a hash of its stage's version, its settings, the user's files that it reads and the
contents of its inputs. It is stored in the output itself. The output is current if it has that
key and its files are whole.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from assay import __version__, artifact
from assay.artifact import is_editable, is_note
from assay.errors import AssayError, NewerFormatError
from assay.pipeline import Contents, Stage, store
from assay.pipeline.store import Stamp, digest, file_hash
from assay.records import FailedRecord, Manifest, Record

_NOTES = ("source", "revision", "bases")  # the fields that only name the model
_NO_CONTENTS = {"key", "notes", "target", "card", "checksum", "versions", "files", *_NOTES}


class Verdict(NamedTuple):
    """What a job's consumers will find once this run has been through it. None if unknown."""

    contents: Contents | None = None
    notes: str | None = None
    reason: str | None = None  # why the job has to run


class Stored(NamedTuple):
    key: str | None
    stamped_notes: str | None
    contents: Contents
    notes: str = ""


class Plan:
    def __init__(
        self,
        forced: Collection[Path] = (),
        adopted: Mapping[Path, str] | None = None,
        hashes_outputs: bool = True,
    ) -> None:
        """`adopted` has keys for the outputs of an earlier release."""
        self._forced, self._adopted, self._hashes_outputs = forced, adopted or {}, hashes_outputs
        self._verdicts: dict[Path, Verdict] = {}

    def reasons(self, jobs: Iterable[Stage]) -> dict[Path, str]:
        """Why each of the jobs that are due has to run, by its output."""
        due = {job: reason for job in jobs if (reason := self.verdict(job).reason)}
        temporary = (one for job in due for one in job.inputs().values() if one.form == "temporary")
        needed = {one.output: "what it makes is not kept" for one in temporary}
        return needed | {job.output: reason for job, reason in due.items()}

    def verdict(self, job: Stage) -> Verdict:
        if job.output not in self._verdicts:
            self._verdicts[job.output] = self._judge(job)
        return self._verdicts[job.output]

    def _judge(self, job: Stage) -> Verdict:
        stamp = stamp_of(job, {role: self.verdict(one) for role, one in job.inputs().items()})
        if job.output in self._forced:
            return Verdict(reason="it was forced")
        if job.form == "temporary":  # it runs when its consumer does
            return Verdict(stamp and {"#key": stamp.key})
        if not job.products[-1].exists() and stamp is None:
            return Verdict(reason="it has not been made")
        if stamp is None:
            return Verdict(reason="an input is made again first, and may change")
        verdict = self.compare(job, stamp)
        if verdict.contents is None and (shelved := on_shelf(job, stamp)):
            return Verdict(shelved.contents, reason="an earlier result fits again")
        return verdict

    def compare(self, job: Stage, stamp: Stamp) -> Verdict:
        """Its output with the stamp that it should have."""
        if not all(path.exists() for path in job.products):
            return Verdict(reason="it has not been made")
        if (found := stored(job)) is None:
            return Verdict(reason="what is there is not a finished result")
        if (found.key or self._adopted.get(job.output)) != stamp.key:
            return Verdict(reason="its settings, its inputs or its stage's version have changed")
        if store.is_unsettled(job) or not job.is_whole() or not self._is_intact(job):
            known = found.contents if job.is_repeatable else None
            return Verdict(known, reason="a file of it is missing or has changed")
        if found.stamped_notes != stamp.notes:
            return Verdict(found.contents, reason="a licence, a card or a name has changed")
        return Verdict(found.contents, found.notes)

    def _is_intact(self, job: Stage) -> bool:
        return job.form != "folder" or not self._hashes_outputs or _verifies(job.output)


def stamp_of(job: Stage, inputs: Mapping[str, Verdict]) -> Stamp | None:
    """None while the contents of an input that it reads are unknown."""
    read = {}
    for role in inputs.keys() - job.unkeyed:
        if (contents := inputs[role].contents) is None:
            return None
        read[role] = {name: value for name, value in contents.items() if job.reads(role, name)}
    own = [(path.name, file_hash(path)) for path in job.files()]
    notes = [(name, found) for name, found in own if is_note(name) and job.notes()]
    key = key_of(job, job.settings(), [file for file in own if file not in notes], read)
    if job.carries_notes:
        return Stamp(key, digest([one.notes for one in inputs.values()]))
    return Stamp(key, job.notes() and digest([job.notes(), notes]))


def key_of(job: Stage, settings: Any, files: Any, read: Mapping[str, Contents]) -> str:
    # A document costs nothing, so each release writes its own.
    version = [job.version, __version__] if job.form == "document" else job.version
    wildcards = {name: value for name, value in job.wildcards.items() if name != "model"}
    return digest([job.name, version, wildcards, settings, files, read])


def stamp_now(job: Stage) -> Stamp:
    """Of a job that is about to run, from its inputs as they are on disk."""
    inputs = {}
    for role, one in job.inputs().items():
        if one.form == "temporary":
            inputs[role] = Verdict({"#key": stamp_now(one).key})
        else:
            found = stored(one)
            inputs[role] = Verdict(found.contents, found.notes) if found else Verdict({})
    stamp = stamp_of(job, inputs)
    assert stamp is not None
    return stamp


def on_shelf(job: Stage, stamp: Stamp) -> Stored | None:
    place = store.shelf(job, stamp.key) if job.is_shelved else None
    return stored(job, place) if place and place.exists() and _verifies(place) else None


def stored(job: Stage, folder: Path | None = None) -> Stored | None:
    """None unless a result is there. An earlier release's has no key."""
    try:
        if job.form == "folder":
            return _in_folder(job, Manifest.read(folder or job.output))
        if job.form == "record":
            if isinstance(record := job.record.outcome(job.output), FailedRecord):
                return None
            return Stored(record.key, record.notes, {"": file_hash(job.output)})
        record = Record.read(store.sidecar(job))
        files = {path.name: file_hash(path) for path in job.products}
        is_same = getattr(record, "files", None) == files
        return Stored(record.key, record.notes, files) if is_same else None
    except NewerFormatError:
        raise
    except (AssayError, OSError):
        return None


def _in_folder(job: Stage, manifest: Manifest) -> Stored:
    hashes = {name: listed.sha256 for name, listed in manifest.files.items()}
    fields = manifest.model_dump()
    contents = {name: found for name, found in hashes.items() if not is_editable(name)}
    contents |= {f"#{name}": value for name, value in fields.items() if name not in _NO_CONTENTS}
    notes = [{n: found for n, found in hashes.items() if is_note(n)}, *map(fields.get, _NOTES)]
    return Stored(manifest.key, manifest.notes, job.contents(contents), digest(notes))


def _verifies(folder: Path) -> bool:
    try:
        artifact.verify(folder, file_hash)
    except (AssayError, OSError):
        return False
    return True
