"""Where models and texts come from: hubs, folders and the files in them. Here, their JSON."""

import json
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


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def dangling(path: Path) -> AssayError:
    return AssayError(
        f"{path} points to a file that is gone: the hub's cache was cleared or the model was "
        f"moved. Delete {path.parent} and run the workflow again."
    )
