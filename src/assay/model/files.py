"""The files of a model's folder."""

from pathlib import Path

from assay.errors import AssayError
from assay.model.architecture import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# The small files that travel with the weights.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "README.md",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
)


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold a checkpoint's tensors."""
    if (folder / SINGLE).is_symlink() or (folder / SINGLE).exists():
        return [SINGLE]
    if not (folder / INDEX).exists():
        raise AssayError(
            f"{folder} has neither {SINGLE} nor {INDEX}. Use a model with safetensors weights; "
            "pickled ones are not read."
        )
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise AssayError(f"{folder / INDEX} has no weight_map from tensors to files. Repair it.")
    names = sorted(set(files.values()))
    for name in names:
        if Path(name).name != name:
            raise AssayError(f"{folder / INDEX} names {name!r}, outside its folder. Repair it.")
    return names


def require_tokenizer(folder: Path) -> None:
    if not any((folder / n).exists() for n in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise AssayError("the model has no tokenizer. Add tokenizer.json to its folder.")


def companions(folder: Path) -> list[Path]:
    return sorted(path for name in COMPANIONS for path in folder.glob(name) if path.is_file())


def special_tokens(folder: Path, kind: str) -> list[int]:
    """The ids of the `bos`, `eos` or `pad` tokens. A model may have none, or several."""
    for name in ("generation_config.json", "config.json"):
        if (folder / name).exists():
            ids = read_json(folder / name).get(f"{kind}_token_id")
            if ids is not None:
                return [i for i in (ids if isinstance(ids, list) else [ids]) if i >= 0]
    return []
