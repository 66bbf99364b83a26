"""The small files that travel with a model's weights."""

from pathlib import Path

from assay.model.architecture import read_json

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
