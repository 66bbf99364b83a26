"""A model's texts as token ids: those that it writes itself, the user's, and the timed prompts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from assay import artifact
from assay.config.text import read_start, user_path
from assay.errors import AssayError
from assay.generate.sampling import write_samples
from assay.measure.memory import sampling_batch
from assay.measure.trial import LINES
from assay.model import read_outline
from assay.model.outline import check_context, check_vocabulary
from assay.progress import note
from assay.records import PromptLines, PromptsManifest
from assay.runtimes.onnx.build import open_sampler
from assay.sources.built_in_texts import PASSAGES, PROMPTS, UserMessage
from assay.sources.documents import Document, parse_address, read_documents
from assay.sources.samples import save_texts
from assay.sources.token_ids import TokenIds
from assay.sources.tokenizer import encode_chat, load_tokenizer, start_tokens


def sample_texts(
    source: Path,
    graph: Path,
    int8_weights: Path,
    purpose: str,
    samples: int,
    length: int,
    threads: int,
    output: Path,
) -> None:
    """The model continues the built-in prompts, as an int8 build that is then thrown away."""
    outline, tokenizer = read_outline(source), load_tokenizer(source)
    prompts = [_encode(tokenizer, prompt) for prompt in PROMPTS[purpose]]
    check_vocabulary(prompts, outline)
    ends = TokenIds.read(source, outline.vocabulary, tokenizer).ends
    check_context(length, outline)
    batch = sampling_batch(outline, length)
    rows: list[list[int]] = []
    with artifact.scratch(output) as scratch:
        session = open_sampler(source, graph, int8_weights, scratch, threads, length)
        for start in range(0, samples, batch):
            numbers = range(start, min(start + batch, samples))
            note(f"samples {start + 1} to {numbers.stop} of {samples}")
            rows += write_samples(session, prompts, ends, numbers, length)
    save_texts(source, tokenizer, rows, {"text": "built-in"}, output)


def _encode(tokenizer: Any, prompt: str | UserMessage) -> list[int]:
    if not isinstance(prompt, UserMessage):
        return tokenizer(prompt)["input_ids"]
    if not tokenizer.chat_template:
        return tokenizer(f"Question: {prompt.message}\nAnswer:")["input_ids"]
    messages = [{"role": "user", "content": prompt.message}]
    return encode_chat(tokenizer, messages, add_generation_prompt=True)


_CHARACTERS_PER_TOKEN = 64  # far above any real text's mean; bounds the work on a huge file
_MARGIN = 256  # tokens before a cut, which may differ from those of the whole text


def read_texts(
    source: Path, text: str, column: str | None, samples: int, length: int, output: Path
) -> None:
    """Consecutive samples from the start of a file or a hub data set."""
    outline = read_outline(source)
    check_context(length, outline)
    settings: dict[str, Any] = {"column": column} if column else {}
    most = (samples * length + _MARGIN) * _CHARACTERS_PER_TOKEN
    if address := parse_address(text):
        from assay.sources.hub import DataSet

        dataset = DataSet(address)
        documents = dataset.documents(column, most)
        settings |= {"text": text, "text_revision": dataset.commit}
    else:
        documents = read_documents(user_path(text), column, most)
        settings["text"] = user_path(text).name
    tokenizer = load_tokenizer(source)
    start = start_tokens(tokenizer)
    width = length - len(start)
    needed = samples * width
    ids = _tokens(tokenizer, documents, start, needed)
    if len(ids) < needed:
        raise AssayError(
            f"{text} has {len(ids)} tokens, and {samples} samples of {length} need {needed}. "
            "Add text, or lower parity.tokens or calibration.samples, whichever it is for."
        )
    rows = [start + ids[at : at + width] for at in range(0, needed, width)]
    check_vocabulary(rows, outline)
    save_texts(source, tokenizer, rows, settings, output)


def _tokens(
    tokenizer: Any, documents: Iterable[Document], start: list[int], needed: int
) -> list[int]:
    """A blank line comes before each text but the first. A chat has its template's own marks."""
    ids: list[int] = []
    for document in documents:
        if isinstance(document, str):
            ids += _first_tokens(tokenizer, ("\n\n" if ids else "") + document, needed - len(ids))
        else:
            chat = encode_chat(tokenizer, document, add_generation_prompt=False)
            ids += chat[len(start) :] if not ids and chat[: len(start)] == start else chat
        if len(ids) >= needed:
            break
    return ids


def _first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """At least `count`, if it has them. A tokenizer takes 200 bytes for each character."""
    size = 4 * (count + _MARGIN)
    while True:
        ids = tokenizer(text[:size], add_special_tokens=False, verbose=False)["input_ids"]
        if len(text) <= size or len(ids) >= count + _MARGIN:
            return ids
        size *= 2


_MOST_CHARACTERS = 1_000_000  # more than a batch of prompts holds; bounds the work on a huge file


def write_prompts(source: Path, prompt: str, output: Path) -> None:
    """`prompt` is the name of a built-in text, or a file."""
    text = PASSAGES.get(prompt) or read_start(user_path(prompt), _MOST_CHARACTERS, strips=True)
    tokenizer = load_tokenizer(source)
    lines = [f"{line}\n" for line in text.split("\n") if line.strip()]
    rows = list(
        filter(None, tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"])
    )
    if not rows:
        raise AssayError(f"the model's tokenizer finds no token in {prompt}. Use another text.")
    check_vocabulary(rows, read_outline(source))
    settings = {"prompt": user_path(prompt).name}
    manifest = PromptsManifest(**artifact.origin(source), settings=settings)
    with artifact.create(output, manifest, ("transformers",)) as folder:
        PromptLines(start=start_tokens(tokenizer), lines=rows).write(folder / LINES)
