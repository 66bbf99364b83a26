"""Starting a module of this package in a new Python, and keeping a process light."""

import os
import sys
from pathlib import Path


def python_running(module: str, *arguments: str) -> list[str]:
    """The command that calls the module's `main`.

    A conda environment does not have this package. Its place comes last, so that it hides nothing.
    """
    code = f"import sys; sys.path.append(sys.argv[1]); import {module} as m; m.main(*sys.argv[2:])"
    place = str(Path(__file__).parent.parent)
    return [sys.executable, "-P", "-X", "faulthandler", "-c", code, place, *arguments]


def spare_torch() -> None:
    """For a process that will never need it. transformers spends seconds on any torch it finds."""
    if "transformers" not in sys.modules:  # or it has found torch already, and counts on it
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def quiet_transformers() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
