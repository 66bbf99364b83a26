"""The built-in calibration and parity texts, which the model writes itself."""

from pathlib import Path
from typing import Any

from assay import artifact
from assay.generate.sampling import write_samples
from assay.measure.memory import sampling_batch
from assay.model import read_outline
from assay.model.outline import check_context, check_vocabulary
from assay.progress import note
from assay.runtimes.onnx.build import open_sampler
from assay.sources.built_in_texts import PROMPTS, Chat
from assay.sources.samples import save_texts
from assay.sources.token_ids import TokenIds
from assay.sources.tokenizer import encode_chat, load_tokenizer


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


def _encode(tokenizer: Any, prompt: str | Chat) -> list[int]:
    if not isinstance(prompt, Chat):
        return tokenizer(prompt)["input_ids"]
    if not tokenizer.chat_template:
        return tokenizer(f"Question: {prompt.message}\nAnswer:")["input_ids"]
    messages = [{"role": "user", "content": prompt.message}]
    return encode_chat(tokenizer, messages, add_generation_prompt=True)
