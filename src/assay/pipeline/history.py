"""Each run's tables, kept for `assay compare`."""

import re
import shutil
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from assay import layout
from assay.records import partial_of

_KEPT = tuple(map(Path, (layout.SUMMARY, layout.REPORT, layout.BEST)))
_TIME = "%Y-%m-%dT%H-%M-%SZ"  # without colons, which some disks refuse
_NAME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\dZ)(?:-(\d+))?")


def keep(tables: list[Path]) -> None:
    """At the end of a run. A table that it did not ask for may be an earlier config's."""
    asked = {*tables, *[Path(layout.BEST)] * (Path(layout.REPORT) in tables)}
    files = [path for path in _KEPT if path in asked and path.is_file()]
    if not files or any(_holds(latest, files) for latest in runs()[-1:]):
        return
    now = datetime.now(UTC).strftime(_TIME)
    names = (Path(layout.HISTORY, f"{now}-{n}" if n > 1 else now) for n in count(1))
    folder = next(name for name in names if not name.exists())
    (partial := partial_of(folder)).mkdir(parents=True, exist_ok=True)
    try:
        for path in files:
            shutil.copyfile(path, partial / path.name)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def runs() -> list[Path]:
    """From the first to the latest, but for the folders that the user has renamed."""
    found = {path: _NAME.fullmatch(path.name) for path in Path(layout.HISTORY).glob("*/")}
    order = {path: (name[1], int(name[2] or 1)) for path, name in found.items() if name}
    return sorted(order, key=order.__getitem__)


def _holds(folder: Path, files: list[Path]) -> bool:
    copies = {path: folder / path.name for path in files}
    return all(
        copy.is_file() and copy.read_bytes() == one.read_bytes() for one, copy in copies.items()
    )
