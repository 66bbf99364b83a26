"""Take in a graph that another tool made, unchanged, so that it is measured as ours are."""

import shutil
from pathlib import Path

from assay.artifact import GENAI_CONFIG, made_by
from assay.config import Variant
from assay.errors import AssayError
from assay.model import read_outline
from assay.runtimes.foreign import find_graph
from assay.stages.variant import draft_variant

_NOTES = """\
The graph and the weights are another tool's, copied unchanged. The config and the tokenizer are
the source model's."""


def write_foreign_variant(
    variant: Variant, source: Path, made: Path, tokenizer: Path, output: Path
) -> None:
    """`made` is the other tool's folder, or the graph file in it."""
    if variant.runtime == "onnxruntime":
        from assay.runtimes.onnx.build.foreign import inspect_graph
    else:
        from assay.runtimes.openvino.build.foreign import inspect_graph

    graph = find_graph(made, variant.runtime)
    if not (outline := read_outline(source)).attends_only:
        raise AssayError(
            "another tool's graph runs only if every layer keeps keys and values, and this "
            "model's do not. Leave path and exporter out."
        )
    foreign = inspect_graph(graph, outline)
    if foreign.precision is None:
        raise AssayError(f"{graph} has weights of no precision that llm-assay knows. Use another.")
    if variant.precision != foreign.precision:
        raise AssayError(
            f"{graph} has {foreign.precision} weights, not {variant.precision}. "
            f"Give the variant precision: {foreign.precision}."
        )
    for name, size in foreign.files.items():
        if Path(name).name != name:
            raise AssayError(
                f"{graph} keeps weights in {name!r}, which is not beside it. "
                "Save it with its data in the same folder."
            )
        if (graph.parent / name).is_symlink() and not (graph.parent / name).exists():
            raise AssayError(
                f"{graph} keeps weights in {name}, a link to a file that is gone. "
                "Put the file itself there; cp -RL copies a folder with what its links point to."
            )
        if not (graph.parent / name).is_file():
            raise AssayError(f"{graph} keeps weights in {name}, which is missing. Copy it too.")
        if (graph.parent / name).stat().st_size < size:
            raise AssayError(f"{graph} keeps weights in {name}, which is cut short. Copy it again.")

    names, config = list(foreign.files), graph.parent / GENAI_CONFIG
    if variant.runtime == "onnxruntime" and config.is_file():
        is_its_own = f'"{graph.name}"'.encode() in config.read_bytes()  # not another graph's
        names += [GENAI_CONFIG] * is_its_own
    with draft_variant(variant, source, source, tokenizer, (), _NOTES, output) as draft:
        for name in names:  # ONNX Runtime refuses weights behind a link
            shutil.copyfile(graph.parent / name, draft.folder / name)
        if variant.runtime == "openvino":
            from assay.runtimes.openvino.build.foreign import forget_folders

            forget_folders(draft.folder / graph.name)
        draft.model_files = list(foreign.files)
        draft.manifest["graph"] = foreign.graph
        if variant.route == "optimum":
            draft.manifest["made_by"] = made_by(made)
