"""Which token has which id, read from a tokenizer's files without loading it."""

import filecmp
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from assay.config.text import read_lines
from assay.errors import AssayError, describe
from assay.sources import read_json, read_optional_json
from assay.sources.files import TOKENIZER_CONFIG, VOCABULARIES, matching

_ADDED_TOKENS = "added_tokens.json"


class Vocabulary(NamedTuple):
    ids: dict[str, int]
    added: set[int]  # control tokens and the like, which a fine-tune may give new names

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    def first_difference(self, other: "Vocabulary") -> str | None:
        """One of its tokens that `other` numbers differently, or has no place for."""
        taken = set(other.ids.values())
        for token, own in self.ids.items():
            if token in other.ids:
                if other.ids[token] != own:
                    return token
            elif own not in other.added and (own not in self.added or own in taken):
                return token
        return None


def tokenizer_folder(folders: Iterable[Path]) -> Path | None:
    """The first that has one, as an adapter's stands in for its base's."""
    return next((folder for folder in folders if matching(folder, VOCABULARIES)), None)


def vocabulary_files(one: Path, other: Path) -> tuple[Path, Path]:
    """Of two folders, and of the same kind if they have one in common."""
    files = [[p for name in VOCABULARIES for p in matching(f, [name])] for f in (one, other)]
    common = [(a, b) for a in files[0] for b in files[1] if a.name == b.name]
    return common[0] if common else (files[0][0], files[1][0])


def are_copies(one: Path, other: Path) -> bool:
    """Which is quicker to find out than to read them. Other kinds keep added tokens elsewhere."""
    return one.name == "tokenizer.json" and filecmp.cmp(one, other, shallow=False)


def read_vocabulary(path: Path) -> Vocabulary:
    try:
        ids, added = _listed(path)
        added |= read_optional_json(path.with_name(_ADDED_TOKENS))
        stated = read_optional_json(path.with_name(TOKENIZER_CONFIG)).get("added_tokens_decoder")
        added |= {token["content"]: number for number, token in (stated or {}).items()}
        whole = {token: int(number) for token, number in (ids | added).items()}
        return Vocabulary(whole, set(map(int, added.values())))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise AssayError(
            f"the tokenizer in {path.parent} lists no tokens ({describe(error)}). Repair it."
        ) from None


def _listed(path: Path) -> tuple[dict[str, int], dict[str, int]]:
    """The ordinary tokens, and the added ones."""
    if path.name == "tokenizer.json":
        content = read_json(path)
        if isinstance(ids := content["model"]["vocab"], list):  # Unigram's, each with a score
            ids = {token: number for number, (token, _) in enumerate(ids)}
        return ids, {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
    if path.suffix == ".json":
        return read_json(path), {}
    if path.suffix == ".txt":
        return {line.rstrip("\n"): number for number, line in enumerate(read_lines(path))}, {}
    if "tiktoken" in path.name or _starts_as_tiktoken(path):
        return {pair[0]: int(pair[1]) for line in read_lines(path) if (pair := line.split())}, {}
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_file=str(path))
    return {pieces.id_to_piece(number): number for number in range(len(pieces))}, {}


def _starts_as_tiktoken(path: Path) -> bool:
    """Some models give such a file SentencePiece's name."""
    with path.open("rb") as file:
        return file.readline(64).rstrip().endswith(b"= 0")
