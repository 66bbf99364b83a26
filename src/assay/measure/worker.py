"""Time one grid point in a process that holds nothing but the runtime and the model."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from assay.config import Point
from assay.errors import AssayError, describe
from assay.measure.machine import peak_memory_mb
from assay.measure.timing import summarize, time_runs
from assay.model.architecture import read_architecture
from assay.runtimes import open_session, runtime_of
from assay.session import SessionSettings


def measure_in_fresh_process(folder: Path, point: Point, threads: int) -> dict[str, Any]:
    # multiprocessing would import the calling script again, and Snakemake with it.
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        arguments = [str(folder), point.model_dump_json(), str(threads), str(answer)]
        code = subprocess.run([sys.executable, "-P", "-m", __name__, *arguments]).returncode
        if not answer.exists():
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else "crashed"
            raise AssayError(
                f"the timed process {cause}. If memory ran out, use a smaller batch or sequence."
            )
        result = json.loads(answer.read_bytes())
    if "error" in result:
        raise AssayError(result["error"])
    return result


def _measure(folder: Path, point: Point, threads: int) -> dict[str, Any]:
    import_module(runtime_of(folder).session_module)
    settings = SessionSettings(point.device, threads, point.sequence + point.new_tokens - 1)
    start = time.perf_counter()
    session = open_session(folder, settings)
    load_ms = (time.perf_counter() - start) * 1000
    runs = time_runs(session, point, read_architecture(folder).vocabulary)
    figures = summarize(runs, point) | {"load_ms": load_ms, "peak_memory_mb": peak_memory_mb()}
    return {
        "figures": figures,
        "samples": [asdict(run) for run in runs],
        "runtime_settings": session.describe(),
    }


def _main(folder: str, point: str, threads: str, answer: str) -> None:
    try:
        result = _measure(Path(folder), Point.model_validate_json(point), int(threads))
    except Exception as error:
        Path(answer).write_text(json.dumps({"error": describe(error)}))
        if not isinstance(error, AssayError):
            raise
    else:
        Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _main(*sys.argv[1:])
