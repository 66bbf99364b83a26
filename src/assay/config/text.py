"""Text files as people save them."""

import codecs
import os
from pathlib import Path

from assay.errors import AssayError

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def user_path(typed: str) -> Path:
    """With `~` expanded. Unlike pathlib, this leaves a `~name` that is no user as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


def read_text(path: Path) -> str:
    """UTF-8, or any Unicode with a byte order mark. Line ends become newlines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise AssayError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise AssayError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise AssayError(f"{path} is not plain text. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
