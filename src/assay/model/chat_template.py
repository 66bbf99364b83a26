"""A chat as its template writes it, and which control tokens in that are the template's own.

The template is given the messages as they are, since it may trim, split or test them. To see where
their characters end up, it is then given them again with some characters changed.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from jinja2 import TemplateError

from assay.errors import AssayError
from assay.model.control_tokens import ControlTokens, Span

Messages = list[dict[str, Any]]
_Render = Callable[[Messages], str]
_Place = tuple[int, str, int]  # a message, its key, and a character of that

# Some chat templates state today's date, which would make another text each day.
_FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"
_ROLES = ("system", "user", "assistant", "tool", "developer", "observation", "ipython", "function")
_MASKS = "~^%0123456789"  # which no change of case, no trimming and no JSON escape touches


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        self.controls = ControlTokens(tokenizer, self._source, "\n".join(self._examples()))
        ends = {end for name in self.controls.names for end in (name[0], name[-1])}
        self._ends = ends | {end.swapcase() for end in ends}
        self._mask = next(mask for mask in _MASKS if mask not in ends)
        named = {str(token) for token in tokenizer.special_tokens_map.values()}
        self._fixed = [n for n in self.controls.names if n in named or n in self._source]

    def render(self, messages: Messages, add_generation_prompt: bool, fixed_date: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                chat_template=_FIXED_DATE * fixed_date + self._source,
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:  # from its own code
            raise AssayError(
                f"the model's chat template refuses the chat that starts "
                f"{messages[0]['content'][:60]!r:.60} ({error}). Correct or remove that chat."
            ) from None

    def own_tokens(self, messages: Messages, text: str, render: _Render) -> list[Span] | None:
        """Where `text`, which is `render(messages)`, has a control token that is no message's.

        None if the template has since begun to write another text, as when it states the time.
        """
        if not (suspects := list(self._suspects(messages))):
            return self.controls.find(text)
        characters = list(text)
        for at in _Trace(messages, text, render, self.controls, self._mask).follow(suspects):
            characters[at] = self._mask
        if render(messages) != text:
            return None
        spans = self.controls.find("".join(characters))
        return [(a, b) for a, b in spans if "".join(characters[a:b]) == text[a:b]]

    def _suspects(self, messages: Messages) -> Iterator[_Place]:
        """The characters that could begin or end a token, even with another message's help."""
        for number, message in enumerate(messages):
            for key, text in message.items():
                if not isinstance(text, str) or (key == "role" and text in _ROLES):
                    continue
                places = [at for at, character in enumerate(text) if character in self._ends]
                # Some templates make a token of the role. It may not be one that ends a turn.
                if key == "role" and text.isidentifier() and not self.controls.find(text):
                    places = [0] * any(text.lower() in token.lower() for token in self._fixed)
                yield from ((number, key, at) for at in places)

    def _examples(self) -> Iterator[str]:
        """What it writes for each role that it takes."""
        chats = [["user"], ["system", "user"], *(["user", role] for role in _ROLES)]
        for roles in [*chats, *(["user", "assistant", role] for role in _ROLES)]:
            with suppress(AssayError):  # such as a tool's message, for want of a name
                yield self.render([{"role": role, "content": "a"} for role in roles], True, True)


class _Trace:
    """Finds characters of the messages in the rendered chat."""

    def __init__(
        self, messages: Messages, text: str, render: _Render, controls: ControlTokens, mask: str
    ) -> None:
        self._messages, self._text, self._render = messages, text, render
        self._controls, self._mask = controls, mask

    def follow(self, places: Sequence[_Place]) -> Iterator[int]:
        """All at once, unless the template then acts otherwise, as when it looks for one."""
        if not places:
            return
        masked = self._edited(dict.fromkeys(places, self._mask))
        if len(masked) == len(self._text):
            pairs = enumerate(zip(masked, self._text, strict=True))
            changed = [at for at, (new, old) in pairs if new != old]
            if all(masked[at] == self._mask for at in changed):
                yield from changed
                return
        if len(places) == 1:
            yield from self._follow_whole(places[0], masked)
        else:
            yield from self.follow(places[: len(places) // 2])
            yield from self.follow(places[len(places) // 2 :])

    def _follow_whole(self, place: _Place, masked: str) -> Iterator[int]:
        """A token that the template looks for stays whole, with a tag on the sides that allow it.

        If none does, the template has cut the message there, which leaves the token out.
        """
        number, key, start = place
        content = self._messages[number][key]
        if not (token := self._controls.at(content, start)):
            return
        tag = next(
            tag for n in count() if (tag := f"{self._mask}{n}{self._mask}") not in self._text
        )
        last = number, key, start + len(token) - 1
        for before, after in [(tag, tag), ("", tag), (tag, "")]:
            edits = {place: before + token[0]}
            edits[last] = edits.get(last, token[-1]) + after
            if (tagged := self._edited(edits)).replace(tag, "") == self._text:
                for match in re.finditer(re.escape(before + token + after), tagged):
                    yield len(tagged[: match.start()].replace(tag, ""))
                return
        # Or it compares the whole message with the token, and then writes it.
        ahead, found, _ = masked.partition(self._mask + token[1:])
        if content.strip() == token and found and self._text.count(token) > masked.count(token):
            starts = [match.start() for match in re.finditer(re.escape(token), self._text)]
            yield starts[ahead.count(token)]

    def _edited(self, edits: dict[_Place, str]) -> str:
        """The chat with other text in place of some characters. Empty if it is then refused."""
        messages = [dict(message) for message in self._messages]
        texts = {(n, key): list(messages[n][key]) for n, key in {place[:2] for place in edits}}
        for (number, key, at), text in edits.items():
            texts[number, key][at] = text
        for (number, key), characters in texts.items():
            messages[number][key] = "".join(characters)
        try:
            return self._render(messages)
        except AssayError:
            return ""
