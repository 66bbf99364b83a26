"""Where models and texts come from: hubs, folders and the files in them. Here, their JSON."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from assay.errors import AssayError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if path.is_symlink():
            raise dangling(path) from None
        raise AssayError(f"{path} is missing. Name a Hugging Face model's folder.") from None
    except (ValueError, RecursionError) as error:
        raise AssayError(f"{path} is not valid JSON ({error}). Repair or replace it.") from None
    if not isinstance(content, dict):
        raise AssayError(f"{path} does not hold a JSON object. Repair or replace it.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """In one step, since another job may be reading or writing a file in a hub's cache."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(content, indent=2) + "\n")
    partial.replace(path)


def dangling(path: Path) -> AssayError:
    return AssayError(
        f"{path} points to a file that is gone: the hub's cache was cleared or the model was "
        "moved. Correct the link, or if it is under results/, run the workflow again."
    )
