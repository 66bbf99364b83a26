"""Errors that a user can act on, and their one-line form."""

import re

_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+")


class AssayError(Exception):
    """Bad input. The message says where, what is wrong and what to do; no traceback is shown."""


def redact(text: str) -> str:
    """Hide hub tokens and the credentials in URLs."""
    return _SECRETS.sub("***", text)


def describe(error: BaseException) -> str:
    """One line that is safe to put in a log or the report."""
    text = str(error) if isinstance(error, AssayError) else f"{type(error).__name__}: {error}"
    return redact(" ".join(text.split()))
