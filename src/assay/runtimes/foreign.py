"""Models that other tools made: finding the graph, and checking that it fits the source model."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from assay.config.variant import DEFAULT_LIMITS
from assay.errors import AssayError
from assay.model.outline import Outline

_GRAPHS = {"onnxruntime": (".onnx", "model.onnx"), "openvino": (".xml", "openvino_model.xml")}


@dataclass(frozen=True)
class Foreign:
    files: dict[str, int]  # the graph and its weights, each with the fewest bytes it must have
    weights: Counter[str]  # how many of its matrices' values have each precision
    graph: dict[str, Any]  # what its session needs to know; kept in the manifest

    @property
    def precision(self) -> str | None:
        """The coarsest that a fair share of the weights have; embeddings are often left finer."""
        common = [name for name in DEFAULT_LIMITS if self.weights[name] > self.weights.total() / 20]
        return common[-1] if common else None


def find_graph(path: Path, runtime: str) -> Path:
    """`path` is the graph file, or a folder with the usual one or with only one."""
    suffix, usual = _GRAPHS[runtime]
    usual_file = path / usual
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


def check_sizes(path: Path, outline: Outline, **found: Any) -> None:
    """A size that the graph leaves open is not checked."""
    sizes = dict(zip(("kv_heads", "head_dim"), outline.caches[0, "key"], strict=True))
    sizes |= {"vocabulary": outline.vocabulary, "layers": len(outline.caches) // 2}
    for name, size in found.items():
        if isinstance(size, int) and size != (expected := sizes[name]):
            raise AssayError(
                f"{path} has {name} {size}, and the model has {expected}. "
                "Name the model that it was made from in the variant's models."
            )
