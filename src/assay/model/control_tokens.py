"""A tokenizer's control tokens, and the ids of a text in which only some of them are meant."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from tokenizers import AddedToken, Tokenizer

from assay.errors import AssayError

Span = tuple[int, int]

_MARKUP = re.compile(r"<(?!0x..>)\S*[^\W\d]\S*>|\[\S*[^\W\d]\S*\]")  # but not a byte, <0x0A>
_PRIVATE_USE = range(0xF0000, 0x10FFFE)


class ControlTokens:
    """The special tokens, and the other marks of the chat template that are tokens."""

    def __init__(self, tokenizer: Any, template: str = "", written: str = "") -> None:
        """`written` is what the template writes around messages."""
        self._tokenizer, self._added = tokenizer, dict(tokenizer.added_tokens_decoder)
        named = set(tokenizer.all_special_tokens)
        self._ids = {
            token.content: number
            for number, token in self._added.items()
            if token.special or token.content in named or _is_mark(token.content, template, written)
        }
        own = [number for number in self._usual(written) if number not in self._added]
        pieces = zip(tokenizer.convert_ids_to_tokens(own), own, strict=True)
        # Those that are in the base vocabulary alone, and so are found by the tokenizer's model.
        self._pieces = {piece: number for piece, number in pieces if _MARKUP.fullmatch(piece)}
        self._ids |= self._pieces
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._models: dict[tuple[str, ...], Any] = {}

    @property
    def names(self) -> Iterable[str]:
        return self._ids.keys()

    def find(self, text: str) -> list[Span]:
        return [match.span() for match in self._pattern.finditer(text)]

    def at(self, text: str, start: int) -> str | None:
        match = self._pattern.match(text, start)
        return match[0] if match else None

    def encode(self, text: str, meant: Sequence[Span] = (), framed: bool = False) -> list[int]:
        """Only those at `meant` become control tokens. `framed` adds the start token, if any."""
        ids = self._usual(text)
        expected = self._among(self._ids[text[start:end]] for start, end in meant)
        # The tokenizer also finds a token that the text spells only once it is normalized.
        if self.find(text) == list(meant) and self._among(ids) == expected:
            return self._usual(text, framed) if framed else ids
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return self._with_stand_ins(text, meant, framed)
        ids = self._in_parts(text, meant)
        if self._among(ids) != expected:
            raise AssayError(
                "the text spells a control token, and the model's tokenizer has no other way to "
                "write it. Remove it from the text, or give the model a tokenizer.json."
            )
        return self._tokenizer.build_inputs_with_special_tokens(ids) if framed else ids

    def _usual(self, text: str, framed: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=framed, verbose=False)["input_ids"]

    def _among(self, ids: Iterable[int]) -> list[int]:
        """The unknown token also stands for ordinary characters."""
        known = set(self._ids.values()) - {self._tokenizer.unk_token_id}
        return [number for number in ids if number in known]

    def _with_stand_ins(self, text: str, meant: Sequence[Span], framed: bool) -> list[int]:
        """By a twin of the tokenizer, whose control tokens are characters that the text lacks.

        It reads the text in one call. Parts that were encoded one by one would not merge across
        their seams, and SentencePiece would begin each with a space.
        """
        backend, present = self._tokenizer.backend_tokenizer, set(text)
        names = list(dict.fromkeys([*self._pieces, *(text[start:end] for start, end in meant)]))
        free = (
            character
            for character in map(chr, _PRIVATE_USE)
            if character not in present and backend.token_to_id(character) is None
        )
        stand_ins = dict(zip(names, islice(free, len(names)), strict=False))
        if len(stand_ins) < len(names):
            raise AssayError("the text has every private-use character of Unicode. Remove them.")
        twin, real = self._twin(stand_ins)
        while True:
            parts, places, done = list[str](), list[int](), 0
            for start, end in meant:
                places.append(start - done + (places[-1] + 1 if places else 0))
                parts += [text[done:start], stand_ins[text[start:end]]]
                done = end
            encoded = twin.encode("".join([*parts, text[done:]]), add_special_tokens=framed)
            added = encoded.special_tokens_mask  # by the post-processor, which has the real ids
            ids = [n if own else real.get(n, n) for n, own in zip(encoded.ids, added, strict=True)]
            found = {
                (place, number)
                for number, offsets in zip(ids, encoded.offsets, strict=True)
                for place in range(*offsets)
            }
            # The tokenizer passes over some tokens in the middle of a word. Those are text too.
            matched = [
                (start, end)
                for (start, end), place in zip(meant, places, strict=True)
                if (place, self._ids[text[start:end]]) in found
            ]
            if len(matched) == len(meant):
                return ids
            meant = matched

    def _twin(self, stand_ins: dict[str, str]) -> tuple[Any, dict[int, int]]:
        """With the real id of each token that it numbers otherwise."""
        backend = self._tokenizer.backend_tokenizer
        twin: Any = Tokenizer(self._model({piece: stand_ins[piece] for piece in self._pieces}))
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(backend, step) is not None:
                setattr(twin, step, getattr(backend, step))
        added = {
            number: AddedToken(
                stand_ins.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for number, token in self._added.items()
            if token.content in stand_ins or token.content not in self._ids
        }
        for piece, number in self._pieces.items():
            if number not in twin.encode(stand_ins[piece]).ids:  # a byte-level model sees bytes
                added[number] = AddedToken(stand_ins[piece])
        twin.add_tokens(list(added.values()))
        return twin, {twin.token_to_id(token.content): number for number, token in added.items()}

    @cached_property
    def _spelled(self) -> list[str]:
        """Those that the tokenizer's model makes from ordinary characters, as a Unigram does."""
        model = self._tokenizer.backend_tokenizer.model
        return [
            name
            for name, number in self._ids.items()
            if len(name) > 1  # a character has no other spelling
            and model.token_to_id(name) == number
            and [token.id for token in model.tokenize(name)] == [number]
        ]

    def _model(self, stand_ins: dict[str, str]) -> Any:
        """The tokenizer's model, with no way from ordinary characters to a control token."""
        backend, key = self._tokenizer.backend_tokenizer, tuple(stand_ins.values())
        if not self._spelled:
            return backend.model
        if key not in self._models:
            # A model is given spaces or the mark that replaces them, but never both.
            names = {name: f" ▁{_PRIVATE_USE[-1]:c}{name}" for name in self._spelled} | stand_ins
            model = _renamed(json.loads(backend.to_str())["model"], names)
            self._models = {key: Tokenizer.from_str(json.dumps({"model": model})).model}
        return self._models[key]

    def _in_parts(self, text: str, meant: Sequence[Span]) -> list[int]:
        """A tokenizer that is written in Python reads the text between two tokens on its own."""
        ids, done, before = list[int](), 0, None
        for start, end in [*meant, (len(text), len(text))]:
            part, number = text[done:start], self._ids.get(text[start:end])
            after = self._added.get(number)
            part = part.lstrip() if before and before.rstrip else part
            part = part.rstrip() if after and after.lstrip else part
            tokens = self._tokenizer.tokenize(part, split_special_tokens=bool(self.find(part)))
            ids += self._tokenizer.convert_tokens_to_ids(tokens)
            ids += [] if number is None else [number]
            done, before = end, after
        return ids


def _is_mark(token: str, template: str, written: str) -> bool:
    """Templates also write words and line ends, and their code has punctuation."""
    if not re.search(r"[^\w\s]", token):
        return False
    return token in written or (token in template and any(map(str.isalpha, token)))


def _renamed(model: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A model as `tokenizer.json` has it. Each piece keeps its id."""
    if isinstance(model["vocab"], list):
        return model | {"vocab": [[names.get(one, one), score] for one, score in model["vocab"]]}
    changed = {"vocab": {names.get(one, one): number for one, number in model["vocab"].items()}}
    merges = [pair for pair in model.get("merges", ()) if not names.keys() & {*pair, "".join(pair)}]
    unknown = model.get("unk_token")
    return model | changed | {"merges": merges, "unk_token": names.get(unknown or "", unknown)}
