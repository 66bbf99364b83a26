"""A model's start, end and padding tokens, which its files may disagree about."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from assay.sources import read_json, read_optional_json, write_json

GENERATION_CONFIG = "generation_config.json"
_END = "eos_token_id"
_KEYS = ("bos_token_id", _END, "pad_token_id")
_INVALID_BYTE = ("<0xFF>", "\xff")  # which no UTF-8 holds, in either kind of vocabulary


@dataclass(frozen=True)
class TokenIds:
    """Each lies inside the embedding tables."""

    vocabulary: int
    start: int | None
    ends: list[int]
    pad: int | None
    spare: int  # the least likely to be generated, for a loader that insists on an end token

    @classmethod
    def read(cls, folder: Path, vocabulary: int, tokenizer: Any = None) -> Self:
        """The end tokens are those that the two configs and the tokenizer name.

        config.json often keeps its model type's default, which may be an ordinary token. So where
        the generation config names any, one of its own counts only if it is a special token.
        """
        stated = read_optional_json(folder / GENERATION_CONFIG)
        sections = _sections(read_json(folder / "config.json"))
        if inside(stated.get(_END), vocabulary):
            special = _special_ids(tokenizer)
            for section in sections:
                section[_END] = [n for n in inside(section.get(_END), vocabulary) if n in special]
        configs = [stated, *sections]
        spare = vocabulary - 1  # a row that only pads the table, if it has any
        if tokenizer is not None:
            configs.append({key: getattr(tokenizer, key) for key in _KEYS})
            known = tokenizer.get_vocab()
            if spare in known.values():
                invalid = inside([known.get(token) for token in _INVALID_BYTE], vocabulary)
                spare = next(iter(invalid), spare)
        starts, ends, pads = (
            [n for config in configs for n in inside(config.get(key), vocabulary)] for key in _KEYS
        )
        start, pad = next(iter(starts), None), next(iter(pads), None)
        return cls(vocabulary, start, list(dict.fromkeys(ends)), pad, spare)

    def write(self, folder: Path) -> None:
        """Into the folder's copies of the configs. One that is right already stays as it is."""
        config = read_json(folder / "config.json")
        for section in _sections(config):
            section |= {key: self._kept(section[key]) for key in _KEYS if key in section}
        if config != read_json(folder / "config.json"):
            write_json(folder / "config.json", config)

        stated = read_optional_json(folder / GENERATION_CONFIG)
        new = stated or {"bos_token_id": self.start, "pad_token_id": self.pad}
        new = new | {key: self._kept(new[key]) for key in new if key.endswith("_token_id")}
        if inside(new.get(_END), self.vocabulary) != self.ends:
            new[_END] = self.ends
            new.pop("_from_model_config", None)  # which lets transformers go back to config.json
        if new != stated:
            # OpenVINO GenAI takes a null for a number.
            write_json(folder / GENERATION_CONFIG, {k: v for k, v in new.items() if v is not None})

    def _kept(self, ids: Any) -> int | list[int] | None:
        """A null in config.json, since a key that is left out has the model type's default."""
        kept = inside(ids, self.vocabulary)
        return None if not kept else kept if isinstance(ids, list) else kept[0]


def inside(ids: Any, vocabulary: int) -> list[int]:
    """Of a config's value, which is an id, a list of them, or none."""
    listed = ids if isinstance(ids, list) else [ids]
    return [n for n in listed if type(n) is int and 0 <= n < vocabulary]


def _special_ids(tokenizer: Any) -> set[int]:
    if tokenizer is None:
        return set()
    added = tokenizer.added_tokens_decoder
    return {*tokenizer.all_special_ids, *(n for n, token in added.items() if token.special)}


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, *([text] if isinstance(text := config.get("text_config"), dict) else [])]
