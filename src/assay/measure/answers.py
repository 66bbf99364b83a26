"""Have a variant answer the report's prompts, greedily."""

from collections.abc import Sequence
from pathlib import Path

from assay import artifact
from assay.config import Settings
from assay.generate import Options
from assay.generate.answering import Codec, Writer
from assay.model import read_outline
from assay.progress import track
from assay.runtimes import open_session
from assay.session import SessionSettings
from assay.sources.documents import Document
from assay.sources.tokenizer import TooLongError


def write_answers(
    variant: Path,
    source: Path,
    prompts: Sequence[Document],
    new_tokens: int,
    device: str,
    threads: int,
    chosen: Settings,
    output: Path,
) -> None:
    artifact.verify(variant)
    codec, options = Codec(source, is_today=False), Options(max_new_tokens=new_tokens)
    context = read_outline(variant).context
    lengths = [_length(codec, prompt, context) for prompt in prompts]
    longest = max((length for length in lengths if isinstance(length, int)), default=1)
    capacity = min(longest + new_tokens - 1, context)  # the last new token is never fed
    # Neither changes an answer, and both take long to set up.
    chosen = chosen.model_copy(update={"compile": None, "model_cache": None})
    writer = Writer(
        open_session(variant, SessionSettings(device, threads, capacity, chosen)), codec
    )
    answers: list[artifact.Record] = []
    for prompt, length in track(list(zip(prompts, lengths, strict=True)), "prompts"):
        if isinstance(length, str):
            answers.append({"prompt": prompt, "skipped": length})
            continue
        (answer,) = writer.answer([writer.ask(prompt, options)])
        kept = {name: getattr(answer, name) for name in ("text", "finish", "rolled")}
        answers.append({"prompt": prompt, **kept})
    record = {"kind": "answers", **artifact.origin(variant), "new_tokens": new_tokens}
    artifact.write_record(output, record | {"answers": answers})


def _length(codec: Codec, prompt: Document, context: int) -> int | str:
    """Or why this model cannot be asked it."""
    if not (isinstance(prompt, str) or codec.has_template):
        return "it is a chat, and the model has no chat template."
    try:
        length = len(codec.encode(prompt, most=context))
    except TooLongError:
        return f"its tokens exceed the model's context of {context}."
    if length > context:
        return f"its {length} tokens exceed the model's context of {context}."
    return length
