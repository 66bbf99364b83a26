"""Errors that a user can act on, and their one-line form."""

import errno
import os
import re
from typing import Self

_SECRETS = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}|\bms-[0-9a-f]{8}-[0-9a-f-]{27}"
    r"|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+|(?<=m_session_id=)[^\s;]+"
)


class AssayError(Exception):
    """Bad input. The message says where, what is wrong and what to do; no traceback is shown."""


class KilledError(AssayError):
    """By SIGKILL, as when memory runs out. With more, it may pass."""


class NewerFormatError(AssayError):
    """A later release wrote the file, so it is neither read nor replaced."""


class DownloadError(AssayError):
    """The hub did not deliver. Unlike a wrong name, that may pass."""

    @classmethod
    def offline(cls, name: str) -> Self:
        return cls(
            f"{name} is not whole in the cache, and HF_HUB_OFFLINE is set. Run once without."
        )

    @classmethod
    def cut_short(cls, name: str, reason: str) -> Self:
        return cls(
            f"the download of {name} was cut short ({reason}). "
            "Run again; the files that are whole are kept."
        )


def redact(text: str) -> str:
    """Hide hub tokens and the credentials in URLs."""
    return _SECRETS.sub("***", text)


def is_disk_full(error: BaseException) -> bool:
    """Native libraries pass on only the system's words for it."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def describe(error: BaseException) -> str:
    """One line that is safe to put in a log or the report."""
    text = str(error) if isinstance(error, AssayError) else f"{type(error).__name__}: {error}"
    if is_disk_full(error):
        text = "the disk is full. Free some space, then run the same command again."
    return redact(" ".join(text.split()))
