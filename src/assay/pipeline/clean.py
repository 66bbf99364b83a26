"""What lies under results/ that we wrote and that the config no longer needs."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from assay import layout
from assay.config import Config
from assay.config.candidates import narrowed
from assay.errors import AssayError
from assay.pipeline import STAGES, Stage, store
from assay.pipeline.adopt import METADATA, adopt, adoptable, unlink_metadata
from assay.pipeline.lock import lock_folder
from assay.pipeline.plan import stored
from assay.pipeline.preflight import refuse_inputs_in_results
from assay.pipeline.stages.search import last_rounds
from assay.pipeline.stages.tables import Report
from assay.pipeline.stages.weights import recipes
from assay.records import Record

_WILDCARD = re.compile(r"\{(\w+)\}")


class Leftover(NamedTuple):
    path: Path
    files: list[Path]  # ours; a folder among them is ours with all that it holds
    kept: list[Path]  # the user's

    @property
    def size(self) -> int:
        inside = (path for folder in self.files if folder.is_dir() for path in folder.rglob("*"))
        return sum(path.lstat().st_size for path in (*self.files, *inside))

    def remove(self) -> None:
        for path in self.files:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        for path in self.files:
            with suppress(OSError):  # up to the first that is not empty
                for folder in path.parents[:-2]:
                    folder.rmdir()


def clean_results(config: Config, where: str, is_dry_run: bool) -> None:
    refuse_inputs_in_results(config, where)
    if not is_dry_run:
        lock_folder()
        unlink_metadata()
        adopt(adoptable(config))  # while the evidence is there
    found = leftovers(config)
    total = sum(one.size for one in found)
    for one in found:
        kept = f" (but for your {', '.join(path.name for path in one.kept)})" if one.kept else ""
        print(f"{one.size / 1e6:10,.1f} MB  {one.path}{kept}")
        if not is_dry_run:
            one.remove()
    done = "would be removed" if is_dry_run else "were removed"
    print(f"{total / 1e6:,.1f} MB {done}." if found else "There is nothing to remove.")


def leftovers(config: Config) -> list[Leftover]:
    needed = _needed_by(Report(config, {})) | _needed_by_candidates(config)
    found = [
        leftover
        for job in _on_disk(config)
        if job.output not in needed and not _is_on_request(job) and (leftover := _ours(job))
    ]
    for folder in Path().glob(layout.SHELF.format(model="*", key="*")):
        model, manifest = folder.parts[1], store.manifest_in(folder)
        made_for = manifest and manifest.target and Path(manifest.target).parts[1]
        if manifest and (made_for == model if made_for else model in config.models):
            found.append(_in_folder(folder))
    for parent in {Path(_WILDCARD.sub("*", pattern)).parent for pattern in STAGES}:
        names = (".*.partial", "..*.new.scratch", ".*.new")  # of jobs that were killed
        paths = (path for name in names for path in Path().glob(f"{parent}/{name}"))
        found += [Leftover(path, [path], []) for path in paths if not store.is_stamped(path)]
    found += [Leftover(METADATA, [METADATA], [])] * METADATA.is_dir()
    return sorted(found)


def _needed_by(target: Stage) -> set[Path]:
    needed, waiting = {target.output}, [target]
    while waiting:
        new = [job for job in waiting.pop().inputs().values() if job.output not in needed]
        needed |= {job.output for job in new}
        waiting += new
    return needed


def _needed_by_candidates(config: Config) -> set[Path]:
    """Until a search has ended, any of them may yet be tried."""
    if not config.is_searched or all(last.is_last for last in last_rounds(config).values()):
        return set()
    every = narrowed(config, dict.fromkeys(config.models, config.variants))
    return _needed_by(Report(every, {}))


def _is_on_request(job: Stage) -> bool:
    """No table needs a profile or a GPTQ checkpoint. Each stays while the config has its owner.

    The config that a search wrote always stays, since it may be the one in use.
    """
    config, names = job.config, job.wildcards
    if job.pattern == layout.TRIED:
        return True
    if job.pattern not in (layout.PROFILE, layout.CHECKPOINT) or job.model not in config.models:
        return False
    return names.get("variant") in config.variants or names.get("recipe") in recipes(config)


def _on_disk(config: Config) -> Iterator[Stage]:
    for pattern, stage in STAGES.items():
        form = re.compile(_WILDCARD.sub(r"(?P<\1>[^./][^/]*)", pattern))
        for path in Path().glob(_WILDCARD.sub("*", pattern)):
            if (match := form.fullmatch(str(path))) and not path.is_symlink():
                yield stage(config, match.groupdict())


def _ours(job: Stage) -> Leftover | None:
    """A copy that the user made names another target. Release 0.1 named none, but left a log."""
    logs = [job.log] * job.log.is_file()
    if job.form == "temporary":
        return Leftover(job.output, [job.output, *logs], []) if logs else None
    if job.form == "document":
        is_unchanged = stored(job) is not None
        files = [job.output, store.sidecar(job), *logs]
        return Leftover(job.output, files, []) if is_unchanged and _is_own(job, files[1]) else None
    if not _is_own(job, job.products[-1]):
        return None
    if job.form == "record":
        return Leftover(job.output, [job.output, *logs], [])
    folder = _in_folder(job.output)
    return folder._replace(files=folder.files + logs)


def _is_own(job: Stage, record: Path) -> bool:
    try:
        target = Record.read(record).target
    except AssayError:
        return False
    return job.log.is_file() if target is None else target == str(job.output)


def _in_folder(folder: Path) -> Leftover:
    own = store.own_files(folder)
    return Leftover(folder, own, sorted(set(folder.iterdir()) - set(own)))
