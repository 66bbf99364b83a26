"""`assay generate` and `assay chat`. Answers go to standard output, and all else to the other."""

import base64
import datetime
import json
import math
import re
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from assay.api import variant_manifest
from assay.config.text import LONGEST_ROW, TOO_LONG, user_path
from assay.errors import AssayError
from assay.generate import Answer, Options
from assay.processes import quiet_transformers, spare_torch
from assay.runtimes import runtime_named
from assay.sources.documents import PromptRow, read_prompts

if TYPE_CHECKING:
    from assay.api.model import Chat, Model

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey
_CUT_SHORT = {
    "length": "; cut at --max-new-tokens",
    "context": "; the context is full",
    "interrupted": "; interrupted",
}
_NO_ANSWER = dict.fromkeys(field.name for field in fields(Answer))
_HELP = "/reset starts again, /exit or Ctrl-D leaves, Ctrl-C ends an answer. \\ continues a line."


def generate(parsed: Namespace) -> None:
    options, keys = _options(parsed), {"system": parsed.system, "raw": parsed.raw}
    if parsed.prompts is not None:
        if parsed.prompt is not None:
            raise AssayError("there is both a prompt and --prompts. Keep one.")
        _answer_rows(parsed, options)
        return
    if parsed.column is not None:
        raise AssayError("--column is for --prompts. Leave it out.")
    prompt = _piped(parsed) if parsed.prompt is None else parsed.prompt
    answer = _load(parsed).generate(prompt, options, on_text=None if parsed.json else _show, **keys)
    _show(json.dumps({"prompt": prompt, **asdict(answer)}) + "\n" if parsed.json else "\n")
    _say(_figures(answer))


def _answer_rows(parsed: Namespace, options: Options) -> None:
    path = user_path(parsed.prompts)
    rows = list(read_prompts(path, parsed.column))
    asked = {n: row.prompt for n, row in enumerate(rows) if row.prompt is not None}
    model, keys = _load(parsed), {"system": parsed.system, "raw": parsed.raw}
    from assay.api.model import PromptError

    try:
        answers = model.generate_many([*asked.values()], options, batch=parsed.batch, **keys)
    except PromptError as error:
        row = rows[list(asked)[error.index]]
        raise AssayError(f"{path}: {row.where}: prompt {row.number}: {error.why}") from None
    names = _output_names(rows)
    for row in rows:
        answer = None if row.prompt is None else next(answers)
        if parsed.json:
            _show(_as_json(row, names, answer))
        elif row.prompt and answer:
            last = row.prompt if isinstance(row.prompt, str) else row.prompt[-1]["content"]
            _show(f"[{row.number}] {last}\n{answer.text}\n\n")
        else:
            _show(f"[{row.number}]\n\n")
        _say(_figures(answer) if answer else f"[row {row.number} has no prompt]")


def chat(parsed: Namespace) -> None:
    options = _options(parsed)
    conversation = _load(parsed).chat(options, system=parsed.system)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and a history)
        _say(_HELP)
    else:
        _as_utf8(sys.stdin)
    while True:
        try:
            message = _read_message()
            if message is None or message.lower() in ("/exit", "/quit"):
                return
            _take_turn(conversation, message)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _say(f"\n{_HELP}")
        except AssayError as error:
            if not sys.stdin.isatty():
                raise
            _say(str(error))


def _take_turn(conversation: "Chat", message: str) -> None:
    if message.lower() == "/reset":
        conversation.reset()
    elif re.fullmatch(r"/[A-Za-z]+", message):
        _say(_HELP)
    elif message:
        before = conversation.dropped_turns
        answer = conversation.say(message, _show)
        _show("\n")
        dropped = conversation.dropped_turns - before
        _say(_figures(answer, f"; oldest turns dropped to fit: {dropped}" if dropped else ""))


def _read_message() -> str | None:
    lines, is_typed = list[str](), sys.stdin.isatty() and sys.stdout.isatty()
    try:
        while not lines or lines[-1].endswith("\\"):
            lines.append(_read_line(("... " if lines else ">>> ") * is_typed).rstrip("\r"))
    except EOFError:
        _show("\n" * is_typed)
        if not lines:
            return None
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _read_line(cue: str) -> str:
    if sys.stdin.isatty():
        return input(cue)
    if not (line := sys.stdin.readline(LONGEST_ROW + 1)):
        raise EOFError
    return _bounded(line).removesuffix("\n")


def _options(parsed: Namespace) -> Options:
    given = {field.name: getattr(parsed, field.name) for field in fields(Options)}
    return Options(**{name: value for name, value in given.items() if value is not None})


def _piped(parsed: Namespace) -> str:
    variant_manifest(user_path(parsed.folder))  # before waiting for input
    if sys.stdin.isatty():
        raise AssayError("there is no prompt. Give one, pipe one in, or name a file in --prompts.")
    _as_utf8(sys.stdin)
    return _bounded(sys.stdin.read(LONGEST_ROW + 1)).removesuffix("\n")


def _bounded(text: str) -> str:
    if len(text) > LONGEST_ROW:
        raise AssayError(f"the prompt {TOO_LONG}")
    return text


def _as_utf8(stream: Any) -> None:
    stream.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)


def _load(parsed: Namespace) -> "Model":
    runtime = runtime_named(variant_manifest(user_path(parsed.folder)).settings.runtime)
    if runtime.session_imports != "torch":
        spare_torch()
    quiet_transformers()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    from assay.api.model import load

    names = ("context", "device", "threads", "speculate", "trust_remote_code")
    return load(parsed.folder, **{name: getattr(parsed, name) for name in names})


def _output_names(rows: list[PromptRow]) -> dict[str, str]:
    """A column that has the name of one of our keys gives way."""
    columns = dict.fromkeys(name for row in rows for name in row.others)
    ours = {"row", "prompt", *_NO_ANSWER}
    names, taken = {name: name for name in columns}, {*ours, *columns}
    for name in filter(ours.__contains__, columns):
        while names[name] in taken:
            names[name] = f"input_{names[name]}"
        taken.add(names[name])
    return names


def _as_json(row: PromptRow, names: dict[str, str], answer: Answer | None) -> str:
    line = {"row": row.number, "prompt": row.cell if row.prompt is None else row.prompt}
    line |= asdict(answer) if answer else _NO_ANSWER
    line |= {names[name]: value for name, value in row.others.items()}
    return json.dumps(_for_json(line), allow_nan=False) + "\n"


def _for_json(value: Any) -> Any:
    """Parquet has kinds of value that JSON lacks."""
    match value:
        case dict():
            return {name: _for_json(inner) for name, inner in value.items()}
        case list() | tuple():
            return list(map(_for_json, value))
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else json.dumps(value)
        case None | str() | int() | float():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
    return str(value)


def _figures(answer: Answer, more: str = "") -> str:
    cached = f" ({answer.cached_tokens} cached)" if answer.cached_tokens else ""
    rate = f", then {answer.decode_tokens_per_s:.1f} tokens/s" if answer.decode_tokens_per_s else ""
    more += "; the static cache rolled, and lost the oldest text" * answer.rolled
    return (
        f"[{answer.prompt_tokens} prompt tokens{cached}, {len(answer.tokens)} new; first token in "
        f"{answer.first_token_ms:.0f} ms{rate}{_CUT_SHORT.get(answer.finish, '')}{more}]"
    )


def _show(text: str) -> None:
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
