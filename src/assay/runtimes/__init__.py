"""The runtimes. Each builds, packs and runs on its own; none imports another."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from assay.artifact import read_manifest
from assay.config.devices import RUNTIMES_ON, kind_of
from assay.errors import AssayError

if TYPE_CHECKING:  # the DAG is built without numpy
    from assay.session import Session, SessionSettings

_ABOUT_DATA = re.compile(r"(?i)external.data|outside the base dir|symlink|(symbolic|hard) link")


@dataclass(frozen=True)
class Runtime:
    package: str  # its modules are imported only when they are used
    libraries: tuple[str, ...]  # the distributions whose versions decide its figures
    options: str | None = None  # the module with `check_option(name, value)`

    def module(self, name: str) -> str:
        return f"assay.runtimes.{self.package}.{name}"

    @property
    def session_module(self) -> str:
        """It has `open_session(folder, settings)` and `require_device(device)`."""
        return self.module("run")


RUNTIMES = {
    "pytorch": Runtime("pytorch", ("torch", "transformers")),
    "onnxruntime": Runtime("onnx", ("onnxruntime",), "run.loading"),
    "openvino": Runtime("openvino", ("openvino",), "properties"),
}


def runtime_of(folder: Path) -> Runtime:
    """The runtime that a variant's manifest names."""
    return RUNTIMES[read_manifest(folder)["settings"]["runtime"]]


def open_session(folder: Path, settings: SessionSettings) -> Session:
    """Load the variant in `folder` on its runtime."""
    name, kind = read_manifest(folder)["settings"]["runtime"], kind_of(settings.device)
    if name not in RUNTIMES_ON[kind]:
        raise AssayError(
            f"{folder} is for {name}, which does not run on {kind}. Use another device."
        )
    try:
        return import_module(RUNTIMES[name].session_module).open_session(folder, settings)
    except Exception as error:  # which links are refused differs by runtime and by release
        if _ABOUT_DATA.search(str(error)) and (links := _links_in(folder)):
            raise AssayError(
                f"{links[0]} is a link, and {name} refuses a graph's data behind one. "
                "Copy the folder with cp -RL, and use the copy."
            ) from None
        raise


def _links_in(folder: Path) -> list[Path]:
    """Symbolic or hard. The weights, being the largest, come first."""
    files = (path for path in folder.iterdir() if path.is_file())
    links = [path for path in files if path.is_symlink() or path.stat().st_nlink > 1]
    return sorted(links, key=lambda path: -path.stat().st_size)
