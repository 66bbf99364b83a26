"""Score a model on the user's labelled rows, by the likeliest choice or by what it writes."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from statistics import fmean

from assay.config.tasks import TaskSection
from assay.errors import AssayError
from assay.generate import Options
from assay.generate.answering import Codec, Writer
from assay.generate.loop import shared_length
from assay.measure.likelihood import Tokens, scoring
from assay.measure.task_records import ScoredRow, TaskScores
from assay.model.outline import check_vocabulary
from assay.progress import note, track
from assay.session import Session
from assay.sources.chat_template import ChatTemplate, ControlTokens, Span
from assay.sources.task_rows import Question, folded, read_questions
from assay.sources.tokenizer import TooLongError, encode_text

Opener = Callable[[int], Session]  # given the capacity

_APART = "\n\n"  # between the system prompt, the shots and the prompt of raw text


def score_table(task: TaskSection, codec: Codec, context: int, open_session: Opener) -> TaskScores:
    shots, questions = read_questions(task)
    if not (task.raw or codec.has_template):
        note("the model has no chat template, so the prompts are raw text")
    is_raw = task.raw or not codec.has_template
    form = (_RawForm if is_raw else _ChatForm)(codec, task.system, shots, context)
    encoded = []
    for question in questions:
        try:
            encoded.append(form.encode(question))
        except AssayError as error:
            raise AssayError(f"{task.data}: {question.where}: {error}") from None
    if task.choices is None:
        prompts = [prompt for prompt, _ in encoded]
        capacity = min(max(map(len, prompts)) + task.most_new_tokens - 1, context)
        options = Options(max_new_tokens=task.most_new_tokens, stop=_stops(task, is_raw, questions))
        writer = Writer(open_session(capacity), codec)
        answers = [
            writer.answer([writer.ask_tokens(prompt, options)], shares=True)[0].text.strip()
            for prompt in track(prompts, "rows")
        ]
    else:
        session = open_session(max(_fed(*pair) for pair in encoded))
        with scoring(session, [len(one) for _, choices in encoded for one in choices]) as scorer:
            chosen = [scorer.likeliest(*pair) for pair in track(encoded, "rows")]
        answers = [one.choices[index] for one, index in zip(questions, chosen, strict=True)]
    rows = [
        ScoredRow(
            row=question.row,
            answer=answer,
            score=is_right(answer, question, task.match),
            prompt=question.prompt,
            expected=" | ".join(question.answers),
        )
        for question, answer in zip(questions, answers, strict=True)
    ]
    return TaskScores(metric="accuracy", score=fmean(row.score or 0 for row in rows), rows=rows)


def is_right(answer: str, question: Question, match: str | None) -> bool:
    if question.choices:
        return answer in question.answers
    given, right = folded(answer), map(folded, question.answers)
    return any(_contains(given, one) for one in right) if match == "contains" else given in right


def _contains(text: str, part: str) -> bool:
    """Not within a longer word or number. Scripts without spaces have no such bounds."""
    letter = "[0-9a-z\u00c0-\u052f]"
    before = (
        rf"(?<!{letter})" * bool(re.match(letter, part[0])) + r"(?<!\d[.,])" * part[0].isdigit()
    )
    after = rf"(?!{letter})" * bool(re.match(letter, part[-1])) + r"(?![.,]\d)" * part[-1].isdigit()
    return bool(re.search(before + re.escape(part) + after, text))


def _stops(task: TaskSection, is_raw: bool, questions: Sequence[Question]) -> list[str]:
    """Raw text has no end of turn. The model would go on with a question of its own."""
    right = [answer for question in questions for answer in question.answers]
    ends = [_APART] if task.match == "contains" else ["\n", _APART]
    return [end for end in ends if is_raw and not any(end in answer for answer in right)]


def _fed(prompt: Tokens, choices: Sequence[Tokens]) -> int:
    """The last token of a choice is never fed."""
    return len(prompt) + max(map(len, choices), default=1) - 1


class _Form:
    """How a question is put to the model."""

    def __init__(
        self, codec: Codec, system: str | None, shots: Sequence[Question], context: int
    ) -> None:
        self._codec, self._system, self._shots, self._context = codec, system, shots, context

    def encode(self, question: Question) -> tuple[Tokens, list[Tokens]]:
        """The prompt, and what each choice adds to it."""
        try:
            prompt, choices = self._encode(question)
            fits = _fed(prompt, choices) <= self._context
        except TooLongError:
            fits = False
        if not fits:
            raise AssayError(
                f"the prompt does not fit the model's context of {self._context} tokens. "
                "Shorten the row, or use fewer shots."
            )
        if not all((prompt, *choices)):
            raise AssayError("the tokenizer finds no token in the prompt or a choice. Reword it.")
        check_vocabulary([prompt, *choices], self._codec.outline)
        return prompt, choices

    def _encode(self, question: Question) -> tuple[Tokens, list[Tokens]]:
        raise NotImplementedError


class _RawForm(_Form):
    @cached_property
    def _controls(self) -> ControlTokens:
        tokenizer = self._codec.tokenizer
        if self._codec.has_template:
            return ChatTemplate(tokenizer, tokenizer.get_chat_template()).controls
        return ControlTokens(tokenizer)

    def _encode(self, question: Question) -> tuple[Tokens, list[Tokens]]:
        text, meant = "", list[Span]()
        for piece, is_cell in self._pieces(question):
            spans = [] if is_cell else self._controls.find(piece)
            meant += [(len(text) + start, len(text) + end) for start, end in spans]
            text += piece
        encode_text(self._codec.tokenizer, text, True, self._context)  # refuses a huge one early
        texts = [text, *(f"{text} {choice}" for choice in question.choices)]
        prompt, *wholes = (self._controls.encode(one, meant, framed=True) for one in texts)
        # A token may span the seam. It then counts with the choice.
        seam = shared_length([prompt, *(whole[:-1] for whole in wholes)])
        return prompt[:seam], [whole[seam:] for whole in wholes]

    def _pieces(self, question: Question) -> Iterator[tuple[str, bool]]:
        """Each with whether it came from the table, where a control token is only text."""
        if self._system:
            yield self._system + _APART, False
        for one in (*self._shots, question):
            done = 0
            for start, end in one.cells:
                yield from ((one.prompt[done:start], False), (one.prompt[start:end], True))
                done = end
            yield one.prompt[done:].rstrip(" "), False  # the answer brings its own space
            if one is not question:
                yield f" {one.answers[0]}{_APART}", True


class _ChatForm(_Form):
    def _encode(self, question: Question) -> tuple[Tokens, list[Tokens]]:
        messages = [
            {"role": role, "content": text}
            for shot in self._shots
            for role, text in (("user", shot.prompt), ("assistant", shot.answers[0]))
        ]
        messages.append({"role": "user", "content": question.prompt})
        prompt = self._codec.encode(messages, self._system, most=self._context)
        return prompt, list(map(self._as_reply, question.choices))

    @cached_property
    def _as_reply(self) -> Callable[[str], Tokens]:
        """A reply's tokens depend on what the template writes before it, which no row changes."""
        tokenizer = self._codec.tokenizer
        template = ChatTemplate(tokenizer, tokenizer.get_chat_template())
        asked = [{"role": "user", "content": "a"}]
        cue, controls = template.render(asked, True, True), template.controls
        replied = template.render([*asked, {"role": "assistant", "content": "b"}], False, True)
        space = " " * replied.startswith(f"{cue} b")  # as after Llama 2's [/INST]
        meant = controls.find(cue)
        before = controls.encode(cue, meant)

        @lru_cache(1024)
        def as_reply(choice: str) -> Tokens:
            encode_text(tokenizer, choice, True, self._context)  # refuses a huge one early
            whole = controls.encode(cue + space + choice, meant)
            is_apart = whole[: len(before)] == before
            return whole[len(before) :] if is_apart else controls.encode(space + choice)

        return as_reply
