"""A conversation, whose cache is kept from turn to turn."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from assay.errors import AssayError
from assay.generate.answering import Answer, OnText, write
from assay.generate.options import Options
from assay.talk.writer import Writer

Message = dict[str, str]

_FULLEST = 0.75  # of the context, after dropping turns. Each drop costs the whole cache.


class Chat:
    def __init__(self, writer: Writer, system: str | None, options: Options) -> None:
        if not writer.codec.has_template:
            raise AssayError("the model has no chat template. Use generate, or an instruct model.")
        # A template may refuse a system prompt, and so may the context.
        writer.codec.encode("Hello", system, most=writer.session.capacity)
        self._writer, self._system, self._options = writer, system, options
        self.reset()

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self.messages: list[Message] = []  # those that the model still sees
        self.dropped_turns = 0

    def say(self, message: str, on_text: OnText | None = None) -> Answer:
        """Ctrl-C ends the answer, and what there is of it stays in the conversation."""
        writer, session = self._writer, self._writer.session
        messages = [*self.messages, {"role": "user", "content": message}]
        if not writer.codec.fits(messages, self._system, session.span):
            messages = self._shortened(messages, written=0)
        turn = self.dropped_turns + len(self.messages) // 2
        draft = writer.draft(messages, self._options, self._system, number=turn, on_text=on_text)
        with _noting_ctrl_c() as halts:
            session.prepare(1)
            # With no turn left to drop, a cache that rolls can still go on.
            while len(messages) > 1:
                write(writer.cache, [draft], session.span, halts)
                if draft.finish != "context":
                    break
                messages = self._shortened(messages, len(draft.tokens))
                draft.prompt, draft.finish = writer.codec.encode(messages, self._system), None
            write(writer.cache, [draft], session.capacity, halts)
        answer = draft.close(session.span)
        self.dropped_turns = turn - len(messages) // 2
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return answer

    def _shortened(self, messages: list[Message], written: int) -> list[Message]:
        codec, room = self._writer.codec, int(_FULLEST * self._writer.session.span) - written
        if not codec.fits(messages[-1:], self._system, room):
            return messages[-1:]
        while not codec.fits(messages, self._system, room):
            messages = messages[2:]
        return messages


@contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C waits for the token in hand, which keeps the cache. A second one raises."""
    usual, pressed = signal.default_int_handler, threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not usual:
        yield pressed.is_set
        return

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, usual)
