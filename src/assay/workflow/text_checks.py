"""Checks of the texts that the config names, from the start of each, before any job starts."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from assay.config import Config
from assay.config.base import suggest
from assay.config.sections import BUILT_IN_PROMPTS
from assay.config.text import read_start, user_path
from assay.errors import AssayError
from assay.texts.address import parse_address
from assay.texts.documents import read_documents
from assay.texts.prompts import report_prompts
from assay.texts.tables import READERS, suffix_of
from assay.workflow.located import at

_DOCUMENTS = 32  # that are read here; the job finds a fault in a later one
_CHARACTERS = 2**16  # of each


def check_texts(config: Config, where: str) -> None:
    if config.benchmark.prompt not in BUILT_IN_PROMPTS:
        with at(where, "benchmark.prompt"):
            _check_prompt(config.benchmark.prompt)
    with at(where, "answers.prompts"):
        report_prompts(config.answers)
    starts: dict[str, object] = {}
    for purpose, section in config.texts.items():
        if section.text is None:
            continue
        with at(where, f"{purpose}.text"):
            if address := parse_address(section.text):
                starts[purpose] = address, section.column
                continue
            path = user_path(section.text)
            documents = read_documents(path, section.column, _CHARACTERS)
            starts[purpose] = list(islice(documents, _DOCUMENTS))
            if not starts[purpose]:
                raise AssayError(f"{path} is empty. Add text, or leave text out.")
    if "parity" in starts and starts.get("calibration") == starts["parity"]:
        raise AssayError(
            f"{where}: parity.text: it is the calibration text, which would flatter the quantizer. "
            "Use different texts."
        )


def check_data_sets(config: Config, purposes: Iterable[str], where: str) -> None:
    """Those that are about to be downloaded, from their lists of files alone."""
    for purpose in purposes:
        if address := parse_address(config.texts[purpose].text or ""):
            from assay.model.hub import DownloadError  # too slow for a dry run
            from assay.texts.hub import DataSet

            with suppress(DownloadError), at(where, f"{purpose}.text"):
                DataSet(address)


def _check_prompt(prompt: str) -> None:
    path = user_path(prompt)
    if not os.path.exists(path):  # noqa: PTH110  (pathlib fails on long text)
        raise AssayError(
            f"{prompt:.80} is neither a file nor a built-in prompt; your own text goes in a file. "
            + suggest(prompt, BUILT_IN_PROMPTS)
        )
    if suffix_of(path) in READERS:
        raise AssayError(f"{path} is not plain text. Save its text as a .txt file.")
    if not read_start(path, _CHARACTERS):
        raise AssayError(f"{path} is empty. Add text, or leave prompt out.")
