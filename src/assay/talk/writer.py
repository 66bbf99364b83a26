"""A session and a tokenizer, which together answer prompts."""

from collections.abc import Sequence

from assay.errors import AssayError
from assay.generate.answering import Answer, Draft, OnText, write
from assay.generate.options import Options
from assay.generate.prefix import PrefixCache
from assay.generate.streaming import Characters
from assay.session import Session
from assay.talk.codec import Codec, Prompt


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
