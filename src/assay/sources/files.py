"""The files of a model's folder."""

import re
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from assay.artifact import CARD, LICENCES, SOURCE_CARD
from assay.config import ModelEntry
from assay.config.text import LONGEST_ROW, read_text, user_path
from assay.errors import AssayError
from assay.records import MANIFEST, Manifest
from assay.sources import read_json, write_json
from assay.sources.lineage import ADAPTER_CONFIG, Part, lineage
from assay.sources.quantization_config import IN_CONFIG, SETTINGS, read_packing
from assay.sources.token_ids import GENERATION_CONFIG

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# A file that holds all the tensors or lists their files. The first that a model has is used.
ENTRIES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
OUTLINE = "outline.json"  # of a traced model; written by llm-assay, and never fetched
CODE = "*.py"  # fetched for `trust_remote_code` only

TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
# A source's templates, in whichever of these, are pinned in the form that a tokenizer reads.
TEMPLATES = (TEMPLATE, PROCESSOR_TEMPLATE, NAMED_TEMPLATES)
_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_TIKTOKEN = ("*.tiktoken", "tiktoken.model")
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", *_SENTENCEPIECE, *_TIKTOKEN)
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
TOKENIZER = (*VOCABULARIES, TOKENIZER_CONFIG, *TOKEN_LISTS, "merges.txt")

FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)\n---[ \t\r]*(\n|$)", re.DOTALL)  # of a card

# The small files that travel with the weights.
COMPANIONS = ("config.json", SETTINGS, GENERATION_CONFIG, *TOKENIZER, TEMPLATE, CARD, *LICENCES)


def is_for_tokenizer(name: str) -> bool:
    """Whether the file of a pinned source leaves its graph and its weights as they are."""
    return any(fnmatchcase(name, p) for p in (*TOKENIZER, TEMPLATE, GENERATION_CONFIG))


def is_pickled(name: str) -> bool:
    return name.endswith(".bin")


def entries(folder: Path) -> list[str]:
    """auto-gptq names its one file as its settings say, or else after its bits and groups."""
    if (packing := read_packing(folder)) is None:
        return list(ENTRIES)
    stems = [packing.file_stem, f"gptq_model-{packing.bits}bit-{packing.group_size}g"]
    return [*ENTRIES[:2], *(f"{stem}.safetensors" for stem in stems if stem), *ENTRIES[2:]]


def find_entry(folder: Path) -> str:
    present = {path.name for path in folder.iterdir()}
    if entry := next((name for name in entries(folder) if name in present), None):
        return entry
    raise AssayError(f"{folder} has no weights. It needs one of {', '.join(ENTRIES)}.")


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold a checkpoint's tensors."""
    index = folder / find_entry(folder)
    if index.suffix != ".json":
        return [index.name]
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise AssayError(f"{index} has no weight_map from tensors to files. Repair it.")
    names, suffix = sorted(set(files.values())), index.suffixes[0]
    for name in names:
        if not re.fullmatch(r"[^/\\\x00-\x1f\ud800-\udfff]{1,200}", name) or name in (".", ".."):
            raise AssayError(f"{index} names {name!r:.200}, outside its folder. Repair it.")
        if Path(name).suffix != suffix:
            raise AssayError(f"{index} names {name!r}, which is no {suffix} file. Repair it.")
    return names


def runs_own_code(folder: Path) -> bool:
    """By its manifest, which unlike any file of the model's is the user's word."""
    manifest = Manifest.read(folder) if (folder / MANIFEST).exists() else None
    return getattr(manifest, "runs_own_code", None) is True


def require_tokenizer(*folders: Path) -> None:
    """In any one of them."""
    if not any(matching(folder, VOCABULARIES) for folder in folders):
        raise AssayError("the model has no tokenizer. Add tokenizer.json to its folder.")


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for name in patterns for path in folder.glob(name) if path.is_file()})


def chat_templates(folder: Path) -> dict[str, str]:
    """By name. Those that transformers' tokenizer takes, or else the processor's."""
    files = {"default": folder / TEMPLATE} if (folder / TEMPLATE).exists() else {}
    files |= {path.stem: path for path in matching(folder, [NAMED_TEMPLATES])}
    found: dict[str, str] = {}
    for name in (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE):
        if not found and "default" not in files and (path := folder / name).exists():
            stated = read_json(path).get("chat_template") or {}
            try:
                if isinstance(stated, list):
                    stated = {one["name"]: one["template"] for one in stated}
                found = {"default": stated} if isinstance(stated, str) else dict(stated)
            except (KeyError, TypeError, ValueError):
                raise AssayError(f"{path}: chat_template is no template. Repair it.") from None
    return found | {name: read_text(path, LONGEST_ROW) for name, path in files.items()}


def local_files(model: ModelEntry) -> list[Path]:
    """Every local file that it is made from, notes included. A base's come before its adapter's."""
    files, small = [], (*COMPANIONS, *TEMPLATES, *[CODE] * model.trust_remote_code)
    for part in reversed(_local_parts(model)):
        names = [ADAPTER_CONFIG, part.adapter] if part.adapter else weight_files(part.folder)
        files += [*matching(part.folder, small), *map(part.folder.joinpath, names)]
    return files


def local_folders(model: ModelEntry) -> list[Path]:
    """Every folder of the user's that it is read from: its own, its bases' and its cache."""
    cache = [user_path(model.cache)] if model.cache else []
    return list(dict.fromkeys([*(part.folder for part in _local_parts(model)), *cache]))


def _local_parts(model: ModelEntry) -> list[Part]:
    """Of a model on a hub, only a local `base` has any."""
    if not model.is_local and model.base is not None:
        model = model.model_copy(update={"source": model.base, "base": None})
    return list(lineage(model))


def copy_companions(source: Path, folder: Path) -> None:
    """For a folder with other weights than the source's, and a model card of its own."""
    for path in matching(source, COMPANIONS):
        if path.name != SETTINGS:
            shutil.copyfile(path, folder / (SOURCE_CARD if path.name == CARD else path.name))
    copy_description(source, folder)


def copy_description(source: Path, folder: Path) -> None:
    """What `read_outline` needs. With the packing, a loader would look for tensors of that kind."""
    config = read_json(source / "config.json")
    if config.pop(IN_CONFIG, None) is None:
        shutil.copyfile(source / "config.json", folder / "config.json")
    else:
        write_json(folder / "config.json", config)
    if (source / OUTLINE).exists():
        shutil.copyfile(source / OUTLINE, folder / OUTLINE)


def copy_code(source: Path, folder: Path) -> None:
    for path in source.glob(CODE):
        shutil.copyfile(path, folder / path.name)
