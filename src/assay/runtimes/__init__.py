"""The runtimes. Each builds, packs and runs on its own; none imports another."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from assay.artifact import read_manifest
from assay.config import Variant
from assay.config.devices import RUNTIMES_ON, kind_of
from assay.config.text import user_path
from assay.errors import AssayError

if TYPE_CHECKING:  # the DAG is built without numpy
    from assay.session import Session, SessionSettings

Imports = Literal["arrays", "torch"]

RUNTIMES = {
    "pytorch": "assay.runtimes.pytorch:PyTorch",
    "onnxruntime": "assay.runtimes.onnx:OnnxRuntime",
    "openvino": "assay.runtimes.openvino:OpenVino",
}
# Any other file beside a ready-made graph may hold its weights.
_NOTES = {".yaml", ".yml", ".txt", ".md", ".csv", ".log", ".py", ".sh"}
_ABOUT_DATA = re.compile(r"(?i)external.data|outside the base dir|symlink|(symbolic|hard) link")


@dataclass(frozen=True)
class BuildInputs:
    """The artifacts that a variant is built from."""

    source: Path
    weights: Path | None = None  # None for a float variant
    calibration: Path | None = None
    exported: Path | None = None
    optimized: Path | None = None
    tokenizer: Path | None = None  # whichever of the two `Runtime.inputs` names
    made: Path | None = None  # optimum's folder


class Runtime:
    """What the rest of llm-assay knows of a runtime. Its modules are imported on first use."""

    version = 1  # of what `build` writes
    session_version = 1  # of how it runs
    libraries: tuple[str, ...] = ()  # the distributions whose versions decide its figures
    session_imports: Imports = "arrays"
    exporter_environment: str | None = None  # the file in envs/ for `exporter: optimum`
    graph_file = ""  # the usual name of a ready-made graph
    is_baseline = False  # whether the report compares the others with it
    options: str | None = None  # the module with `check_option(name, value)`

    def module(self, name: str) -> str:
        return f"{type(self).__module__}.{name}"

    @property
    def session_module(self) -> str:
        return self.module("run")

    def inputs(self, variant: Variant) -> tuple[str, ...]:
        """Those of exported, optimized, tokenizer and openvino_tokenizer that `build` reads."""
        return ("tokenizer",)

    def gpus(self, variant: Variant) -> int:
        """How many a session on cuda takes."""
        return variant.ranks

    def gpus_of(self, folder: Path) -> int:
        """As `gpus`, for a variant that is built."""
        return 1

    def ready_made_files(self, variant: Variant) -> list[Path]:
        """The user's files that decide a variant with a `path`."""
        assert variant.path is not None
        files = sorted(find_graph(user_path(variant.path), variant.runtime).parent.iterdir())
        return [file for file in files if file.is_file() and file.suffix.lower() not in _NOTES]

    def build_imports(self, variant: Variant, is_traced: bool) -> Imports:
        return "torch" if variant.transform else "arrays"

    def build(self, variant: Variant, inputs: BuildInputs, output: Path) -> None:
        import_module(self.module("build")).write_variant(variant, inputs, output)

    def open_session(self, folder: Path, settings: SessionSettings) -> Session:
        return import_module(self.session_module).open_session(folder, settings)

    def require_device(self, device: str) -> None:
        import_module(self.session_module).require_device(device)


def runtime_named(name: str) -> Runtime:
    module, _, descriptor = RUNTIMES[name].partition(":")
    return getattr(import_module(module), descriptor)()


def runtime_of(folder: Path) -> Runtime:
    """The runtime that a variant's manifest names."""
    return runtime_named(read_manifest(folder)["settings"]["runtime"])


def open_session(folder: Path, settings: SessionSettings) -> Session:
    """Load the variant in `folder` on its runtime."""
    name, kind = read_manifest(folder)["settings"]["runtime"], kind_of(settings.device)
    if name not in RUNTIMES_ON[kind]:
        raise AssayError(
            f"{folder} is for {name}, which does not run on {kind}. Use another device."
        )
    try:
        return runtime_named(name).open_session(folder, settings)
    except Exception as error:  # which links are refused differs by runtime and by release
        if _ABOUT_DATA.search(str(error)) and (links := _links_in(folder)):
            raise AssayError(
                f"{links[0]} is a link, and {name} refuses a graph's data behind one. "
                "Copy the folder with cp -RL, and use the copy."
            ) from None
        raise


def find_graph(path: Path, runtime: str) -> Path:
    """`path` is the graph file, or a folder with the usual one or with only one."""
    usual_file = path / runtime_named(runtime).graph_file
    suffix = usual_file.suffix
    if gone := next((p for p in (path, usual_file) if p.is_symlink() and not p.exists()), None):
        raise AssayError(f"{gone} is a link to a file that is gone. Put the file itself there.")
    if not path.exists():
        raise AssayError(f"{path} does not exist. Check the path, which starts from {Path.cwd()}.")
    if not path.is_dir():
        if path.suffix.lower() != suffix:
            raise AssayError(f"{runtime} needs a {suffix} file, not {path.name}. Name one.")
        return path
    if usual_file.is_file():
        return usual_file
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == suffix)
    graphs = [file for file in files if file.is_file() and "tokenizer" not in file.name.lower()]
    if not graphs:
        raise AssayError(
            f"{path} holds no {suffix} model. Name the folder that does, or change runtime."
        )
    if len(graphs) > 1:
        names = ", ".join(graph.name for graph in graphs)
        raise AssayError(f"{path} holds several models: {names}. Name one of these files.")
    return graphs[0]


def _links_in(folder: Path) -> list[Path]:
    """Symbolic or hard. The weights, being the largest, come first."""
    files = (path for path in folder.iterdir() if path.is_file())
    links = [path for path in files if path.is_symlink() or path.stat().st_nlink > 1]
    return sorted(links, key=lambda path: -path.stat().st_size)
