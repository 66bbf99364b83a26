"""Keeping local paths out of the files that people share. Those hold the last name only."""

import os
import re
from pathlib import Path
from typing import Any

from assay.config.text import user_path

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
