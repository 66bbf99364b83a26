"""The address of files in a data set on the Hugging Face hub."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from assay.errors import AssayError

_FORM = "hf://datasets/owner/name/path, with @revision after the name if wanted"
_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)", re.ASCII)


@dataclass(frozen=True)
class Address:
    dataset: str
    revision: str | None
    pattern: str  # a file, a folder, or a glob


def parse_address(text: str) -> Address | None:
    """None for a local path."""
    if "://" not in text:
        return None
    if not (match := _ADDRESS.fullmatch(text)):
        raise AssayError(f"this is no address of a hub data set. Write {_FORM}, or name a file.")
    return Address(match[1], match[2] and unquote(match[2]), match[3].rstrip("/"))
