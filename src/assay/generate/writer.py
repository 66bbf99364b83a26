"""A session and a tokenizer, which together answer prompts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from assay.errors import AssayError
from assay.generate import Options
from assay.generate.answering import Answer, Draft, OnText, write
from assay.generate.loop import PrefixCache
from assay.generate.streaming import Characters
from assay.model import read_outline
from assay.model.outline import check_vocabulary
from assay.session import Session
from assay.sources.token_ids import TokenIds
from assay.sources.tokenizer import TooLongError, encode_chat, encode_text, load_tokenizer

Messages = Sequence[Mapping[str, str]]
Prompt = str | Messages


class Codec:
    def __init__(self, folder: Path, is_today: bool = True) -> None:
        """Unless `is_today`, a template that states the date always states the same."""
        self._tokenizer, self._outline = load_tokenizer(folder), read_outline(folder)
        self._ends = set(TokenIds.read(folder, self._outline.vocabulary, self._tokenizer).ends)
        self._is_today = is_today

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def continues(self, prompt: Prompt, system: str | None, raw: bool) -> bool:
        """Whether the model goes on with the prompt as plain text, with no chat template."""
        is_plain = isinstance(prompt, str) and system is None
        if raw and not is_plain:
            raise AssayError("raw text has no system prompt and no messages. Leave raw out.")
        return is_plain and (raw or not self.has_template)

    def fits(self, prompt: Prompt, system: str | None, room: int) -> bool:
        try:
            return len(self.encode(prompt, system, most=room)) <= room
        except TooLongError:
            return False

    def encode(
        self, prompt: Prompt, system: str | None = None, raw: bool = False, most: int | None = None
    ) -> list[int]:
        """A prompt of far over `most` tokens is refused, with most of it unread."""
        if not isinstance(system, str | None):
            raise AssayError(f"system is {system!r:.80}. Pass a text.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, Sequence) or not all(map(_is_a_message, messages)):
            raise AssayError(
                "the prompt is neither a text nor a list of messages. Give each message a role "
                "and a content, both as text; for several prompts, call generate_many."
            )
        messages = [*([] if system is None else [{"role": "system", "content": system}]), *messages]
        if not messages or not messages[-1]["content"]:
            raise AssayError("the prompt is empty. Give it some text.")
        try:
            "".join(message["role"] + message["content"] for message in messages).encode()
        except UnicodeEncodeError:
            raise AssayError("the prompt is not valid Unicode. Pass it as UTF-8.") from None
        if self.continues(prompt, system, raw):
            tokens = encode_text(self._tokenizer, messages[0]["content"], raw, most)
        else:
            chat = list(map(dict, messages))
            tokens = encode_chat(self._tokenizer, chat, True, not self._is_today, most)
        if not tokens:
            raise AssayError("the model's tokenizer finds no token in the prompt. Use other text.")
        check_vocabulary([tokens], self._outline)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def ends(self, options: Options) -> set[int]:
        """A stop word that is a special token never shows in the text, so it is an end token."""
        for token in options.end_tokens:
            if token >= self._outline.vocabulary:
                raise AssayError(
                    f"end token {token} is not among the model's {self._outline.vocabulary}. "
                    "Use a lower id."
                )
        added = self._tokenizer.added_tokens_decoder.items()
        named = {n for n, token in added if token.special and token.content in options.stop}
        return self._ends | named | set(options.end_tokens)


def _is_a_message(one: object) -> bool:
    return isinstance(one, Mapping) and all(
        isinstance(one.get(k), str) for k in ("role", "content")
    )


class Writer:
    def __init__(self, session: Session, codec: Codec) -> None:
        self.session, self.codec, self.cache = session, codec, PrefixCache(session)

    def draft(
        self,
        prompt: Prompt,
        options: Options,
        system: str | None = None,
        raw: bool = False,
        number: int = 0,
        on_text: OnText | None = None,
    ) -> Draft:
        tokens = self.codec.encode(prompt, system, raw, self.session.capacity)
        if len(tokens) > self.session.capacity:
            raise AssayError(
                f"the prompt has {len(tokens)} tokens, and the context holds "
                f"{self.session.capacity}. Shorten it, or ask for a larger context."
            )
        before = tokens if self.codec.continues(prompt, system, raw) else ()
        characters = Characters(self.codec.decode, before)
        return Draft(tokens, options, self.codec.ends(options), characters, number, on_text)

    def answer(self, drafts: Sequence[Draft]) -> list[Answer]:
        """From an empty cache, so that no answer depends on the one before."""
        self.cache.clear()
        self.session.prepare(len(drafts))
        write(self.cache, drafts, self.session.capacity)
        return [draft.close(self.session.span) for draft in drafts]
