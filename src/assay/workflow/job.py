"""What every script does around its stage: log, and fail with one line."""

import faulthandler
import io
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from assay.artifact import ERROR, MANIFEST, verify, write_record
from assay.config.text import without_folders
from assay.errors import AssayError, KilledError, describe, is_disk_full, redact
from assay.gpus import visible
from assay.measure.machine import peak_memory_mb, usable_cores
from assay.measure.trial import ranks_of
from assay.progress import WARNING, note
from assay.sources.files import runs_own_code
from assay.workflow.claims import claim
from assay.workflow.specs import settings_of

_FAILED = "FAILED: "
_CRASHED = "Fatal Python error: "  # as faulthandler reports a signal
_HASHED_UP_TO = 64e6  # bytes, above any tokenizer. The stages that read larger files hash those.


class Job:
    """A script's `snakemake` object, as paths and settings."""

    def __init__(self, snakemake: Any) -> None:
        self._inputs = dict(snakemake.input.items())
        self.output = Path(snakemake.output[0])
        self.settings = settings_of(snakemake.params.spec)
        self.threads: int = min(snakemake.threads, usable_cores())  # a node may have fewer
        self.wildcards, self._resources = snakemake.wildcards, snakemake.resources
        self.device: str = self._resources.get("device", "cpu")

    def begin(self) -> AbstractContextManager[object]:
        """Check its inputs against their manifests, and take its GPUs."""
        for path in self._inputs.values():
            if isinstance(path, str) and Path(path).name == MANIFEST:
                verify(Path(path).parent, _HASHED_UP_TO)
        if self._resources.get("submitted"):  # the cluster has given it its own
            return nullcontext()
        has_gpu = self.device == "auto" and visible()
        variant = self.optional_folder("variant")  # Snakemake may have cut the resource `gpu`
        return claim("cuda" if has_gpu else self.device, ranks_of(variant) if variant else 1)

    def can_fail_alone(self, error: Exception) -> bool:
        """Snakemake fails a cluster's whole group for one job. That is right if memory ran out."""
        is_grouped = self._resources.get("submitted") and self.wildcards.get("batch")
        has_record = self.output.suffix == ".json"
        return bool(is_grouped and has_record) and not (
            isinstance(error, KilledError) or is_disk_full(error)
        )

    def spare_torch(self) -> None:
        """A tokenizer needs none, and transformers spends seconds on any torch it finds."""
        if not runs_own_code(self.folder("source")):
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]

    def folder(self, name: str) -> Path:
        """The artifact whose manifest is the input `name`."""
        return self.path(name).parent

    def path(self, name: str) -> Path:
        return Path(self._inputs[name])

    def paths(self, name: str) -> list[Path]:
        return list(map(Path, self._inputs[name]))

    def optional_folder(self, name: str) -> Path | None:
        return self.folder(name) if name in self._inputs else None

    def trial(self) -> dict[str, Any]:
        """The fields of a `Trial`."""
        paths = {"variant": self.folder("variant"), "text": self.optional_folder("prompts")}
        return self.settings | paths | {"cores": self.threads}


@contextmanager
def running(snakemake: Any) -> Iterator[Job]:
    """Send all output to the job's log, that of native libraries too. Import stages inside."""
    console = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    log = Path(snakemake.log[0])
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = _Redacting(io.FileIO(2, "w", closefd=False), "utf-8", "replace")
    faulthandler.enable(2)
    start, job, has_begun = time.monotonic(), Job(snakemake), False
    try:
        note(f"{snakemake.rule}: started")
        with job.begin():
            has_begun = True
            yield job
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        with suppress(OSError):  # the log's disk may be full
            if not isinstance(error, AssayError):
                traceback.print_exc()
            print(f"\n{_FAILED}{describe(error)}", flush=True)
        print(f"{snakemake.rule} failed: {describe(error)}", file=console, flush=True)
        if not (has_begun and job.can_fail_alone(error)):
            sys.exit(1)
        reason = f"{snakemake.rule}: {describe(error)} (log: {log})"
        write_record(job.output, {ERROR: without_folders(reason)})
    for line in log.read_text("utf-8", "replace").splitlines():
        if line.startswith(WARNING):
            print(line, file=console, flush=True)
    seconds = time.monotonic() - start
    note(f"{snakemake.rule}: finished in {seconds:.1f} s, with a peak of {peak_memory_mb():.0f} MB")


def failure_in(log: Path) -> str:
    """Why the job that wrote `log` failed."""
    if not log.exists():
        return "the job never started. Snakemake's output says why, such as a refused submission."
    for line in reversed(log.read_text("utf-8", "replace").splitlines()):
        if line.startswith(_FAILED):
            return redact(line.removeprefix(_FAILED))
        if line.startswith(_CRASHED):
            signal = line.removeprefix(_CRASHED)
            return f"native code crashed ({signal}). Try other settings, or check the disk space."
    return "the job was killed or crashed. Check that it has enough memory, time and disk space."


class _Redacting(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        self.flush()
        return len(text)
