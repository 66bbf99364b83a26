"""Carrying out one job: its log, its GPUs, its stage, and the one line that says why it failed."""

import faulthandler
import io
import os
import sys
import time
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from pydantic import BaseModel

from assay import layout
from assay.config import Config
from assay.config.text import without_folders
from assay.errors import AssayError, KilledError, describe, is_disk_full, redact
from assay.gpus import visible
from assay.measure.machine import peak_memory_mb, usable_cores
from assay.pipeline import STAGES, Slot, Stage, stages, store  # noqa: F401  (stages fills STAGES)
from assay.pipeline.gpu_lock import lock_gpus
from assay.pipeline.plan import Plan, on_shelf, stamp_now
from assay.pipeline.store import Stamp
from assay.processes import spare_torch
from assay.progress import note
from assay.records import FailedRecord

FAILED = "FAILED: "
_CRASHED = "Fatal Python error: "  # as faulthandler reports a signal


class Order(BaseModel):
    """A job, as it is handed to another process."""

    config: Config
    pattern: str
    wildcards: dict[str, str]
    stamp: Stamp
    slot: Slot
    log: Path
    is_submitted: bool  # to a cluster, which has given it its own GPUs

    @property
    def job(self) -> Stage:
        return STAGES[self.pattern](self.config, self.wildcards)


def main(order_file: str) -> None:
    """In a process of its own. All output goes to the log, that of native libraries too."""
    order = Order.model_validate_json(Path(order_file).read_bytes())
    with order.log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = _Redacting(io.FileIO(2, "w", closefd=False), "utf-8", "replace")
    faulthandler.enable(2)
    job, start = order.job, time.monotonic()
    if job.imports == "tokenizer":
        spare_torch()
    try:
        note(f"{job.name}: started")
        with _gpus(job, order):
            carry_out(job, order.stamp, order.slot)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        with suppress(OSError):  # the log's disk may be full
            print(failure_text(error), flush=True)
        if not _can_fail_alone(job, order, error):
            sys.exit(1)
        reason = f"{job.name}: {describe(error)} (log: {order.log})"
        FailedRecord(error=without_folders(reason)).write(job.output)
    seconds = time.monotonic() - start
    note(f"{job.name}: finished in {seconds:.1f} s, with a peak of {peak_memory_mb():.0f} MB")


def reuse(job: Stage) -> bool:
    """Whether an earlier result serves, now that the job's inputs are known."""
    store.settle(job)
    stamp = stamp_now(job)
    if (verdict := Plan().compare(job, stamp)).contents is None and on_shelf(job, stamp):
        store.restore(job, stamp.key)
        verdict = Plan().compare(job, stamp)
    return verdict.reason is None


def carry_out(job: Stage, stamp: Stamp, slot: Slot) -> None:
    store.settle(job)
    if job.form == "document":
        store.make_room(job)
    threads = min(slot.threads, usable_cores())  # a node may have fewer
    job.run(store.staging(job), slot._replace(threads=threads))
    store.commit(job, stamp)


def failure_text(error: Exception) -> str:
    """For the log."""
    trace = "" if isinstance(error, AssayError) else "".join(traceback.format_exception(error))
    return redact(f"{trace}\n{FAILED}{describe(error)}")


def failure_in(log: Path) -> str:
    """Why the job that wrote `log` failed."""
    if not log.exists():
        return "the job never started. Snakemake's output says why, such as a refused submission."
    for line in reversed(log.read_text("utf-8", "replace").splitlines()):
        if line.startswith(FAILED):
            return redact(line.removeprefix(FAILED))
        if line.startswith(_CRASHED):
            signal = line.removeprefix(_CRASHED)
            return f"native code crashed ({signal}). Try other settings, or check the disk space."
    return "the job was killed or crashed. Check that it has enough memory, time and disk space."


def _gpus(job: Stage, order: Order) -> AbstractContextManager[object]:
    if order.is_submitted:
        return nullcontext()
    device = order.slot.device
    return lock_gpus("cuda" if device == "auto" and visible() else device, job.gpus)


def _can_fail_alone(job: Stage, order: Order, error: Exception) -> bool:
    """Snakemake fails a cluster's whole group for one job. That is right if memory ran out."""
    is_grouped = order.is_submitted and job.pattern == layout.BENCHMARK
    return is_grouped and not (isinstance(error, KilledError) or is_disk_full(error))


class _Redacting(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        self.flush()
        return len(text)
