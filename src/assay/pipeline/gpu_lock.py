"""One job to a GPU. Snakemake counts the GPUs in use, but does not say which are free."""

import errno
import fcntl
import os
import time
from contextlib import ExitStack
from pathlib import Path

from assay.config.devices import kind_of
from assay.errors import AssayError
from assay.gpus import VISIBLE, Gpu, gpus_of, visible

_FOLDER = Path(".snakemake/gpus")
_RETRY_S = 0.2


def lock_gpus(device: str, count: int) -> ExitStack:
    """Holds the GPUs until it is closed or the process ends. `cuda` then means those alone."""
    if kind_of(device) != "cuda":
        return ExitStack()
    is_named = device != "cuda"
    count = 1 if is_named else count
    named = gpus_of(device, count)  # which refuses if there are too few
    _FOLDER.mkdir(parents=True, exist_ok=True)
    while True:
        # All or none, so that two jobs never wait for each other.
        with ExitStack() as held:
            free = (gpu for gpu in (named if is_named else visible()) if _takes(gpu, held))
            taken = [gpu.uuid for _, gpu in zip(range(count), free, strict=False)]
            if len(taken) == count:
                if not is_named:
                    os.environ[VISIBLE] = ",".join(taken)
                return held.pop_all()
        time.sleep(_RETRY_S)


def _takes(gpu: Gpu, held: ExitStack) -> bool:
    try:
        file = held.enter_context((_FOLDER / gpu.uuid).open("a"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        if len(visible()) > 1:  # with one, Snakemake's count is enough
            raise AssayError(
                "this file system has no locks, so jobs cannot share out the GPUs. Work in "
                f"another folder, or name one GPU in {VISIBLE}."
            ) from None
    return True
