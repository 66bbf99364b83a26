"""Text files as people save them, and local paths, which shared files leave out."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from assay.errors import AssayError

LONGEST_ROW = 2**24  # characters, which are millions of tokens
TOO_LONG = f"has over {LONGEST_ROW:,} characters. Shorten it, or split it into several."

_BLOCK = 2**16
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def user_path(typed: str) -> Path:
    """With `~` expanded. Unlike pathlib, this leaves a `~name` that is no user as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


def read_text(path: Path, most: int) -> str:
    """All of a file that may have up to `most` characters."""
    with open_text(path) as file:
        text = file.read(most + 1)
    if len(text) > most:
        raise AssayError(f"{path} has over {most:,} characters. Check that it is the right file.")
    return plain(text, path)


def read_start(path: Path, most: int, strips: bool = False) -> str:
    """Up to `most` characters, after any leading spaces if it `strips`. None of a blank file."""
    with open_text(path) as file:
        start = part = file.read(most)
        while part.isspace():
            part = file.read(_BLOCK)
        if strips:
            start = part.lstrip()[:most]
            start += file.read(most - len(start))
    return plain(start, path) if part else ""


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise AssayError(f"{path}: line {number} {TOO_LONG}")
            yield line


def plain(text: str, path: Path) -> str:
    if "\0" in text:
        raise AssayError(f"{path} is not plain text. Save it as UTF-8 text.")
    return text


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or any Unicode with a byte order mark, gzipped or not. Line ends become newlines."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            first = file.peek(4)
            encoding = next((name for m, name in _MARKS if first.startswith(m)), "utf-8-sig")
            text = io.TextIOWrapper(file, encoding)
            try:
                yield text
            except UnicodeDecodeError as error:
                # The error knows its place in the last block that was read, and no more.
                before = file.tell() - len(error.object) + error.start
                file.seek(0)
                blocks = (file.read(min(_BLOCK, before - at)) for at in range(0, before, _BLOCK))
                line = sum(block.count(b"\n") for block in blocks) + 1
                raise AssayError(
                    f"{path}: line {line} is not UTF-8. Save the file as UTF-8."
                ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise AssayError(f"{path} is not a whole gzip file. Download or copy it again.") from None
    except OSError as error:
        raise AssayError(f"{path} cannot be read ({error.strerror}). Check the path.") from None


# Not the slashes of an address, of a relative path or of a unit.
_ROOT = re.compile(r"file:///|(?<![\w./~<)\]}*-])~?/(?=[^\s/>])")
_PLAIN_FOLDER = re.compile(r"[^\s/'\"]+/+(?=[^\s/)'\",;])")
_ANY_FOLDER = re.compile(r"[^/\n]{1,255}/+(?=[^\s/)'\",;])")


def name_of(typed: str) -> str:
    """Of a file or a folder, also one that is typed as `.` or `~`."""
    return Path(os.path.normpath(user_path(typed).absolute())).name


def with_names(value: Any) -> Any:
    """JSON, with a name in place of each value that is an absolute path."""
    if isinstance(value, dict):
        return {key: with_names(one) for key, one in value.items()}
    if isinstance(value, list):
        return [with_names(one) for one in value]
    return name_of(value) if isinstance(value, str) and value.startswith(("/", "~/")) else value


def without_folders(message: str) -> str:
    """With each absolute path cut to its name, or to its place in `results/`."""
    rest, kept = message.replace(f"{Path.cwd() / 'results'}/", "results/"), ""
    while root := _ROOT.search(rest):
        start, end = root.span()
        quote = rest[start - 1 : start] if rest[start - 1 : start] in ("'", '"') else None
        while folder := _ANY_FOLDER.match(rest, end):
            # Only quotes or the disk tell a space in a folder's name from the end of the path.
            whole = user_path(rest[start : folder.end()])
            is_quoted = quote and quote not in folder[0]
            if not (_PLAIN_FOLDER.match(rest, end) or is_quoted or os.path.isdir(whole)):  # noqa: PTH112
                break
            end = folder.end()
        kept, rest = kept + rest[:start], rest[end:]
    return kept + rest
