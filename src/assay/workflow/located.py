"""Saying which key of the config an error belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager

from assay.errors import AssayError


@contextmanager
def at(where: str, key: str) -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        raise type(error)(f"{where}: {key}: {error}") from None
    except OSError as error:
        raise AssayError(f"{where}: {key}: {error.strerror}. Check the path.") from None
