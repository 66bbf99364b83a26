"""A tokenizer's steps and its chat template, in the plainer forms that outside loaders know."""

import json
import re
from collections.abc import Mapping
from typing import Any

import jinja2

from assay.runtimes.tokenizer_check import is_chat

Step = dict[str, Any]

SPACE = "\u2581"  # as SentencePiece writes it


def pipeline_of(tokenizer: Any) -> dict[str, Any]:
    """What transformers runs. Its class may have built other steps than `tokenizer.json` has."""
    return json.loads(tokenizer.backend_tokenizer.to_str())


def steps_of(part: Step | None) -> list[Step]:
    """Of a normalizer, a pre-tokenizer or a decoder, however its sequences are nested."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    (inner,) = (value for value in part.values() if isinstance(value, list))
    return [step for one in inner for step in steps_of(one)]


def split_on(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def restoring_spaces(sign: str) -> Step:
    return {"type": "Replace", "pattern": {"String": sign}, "content": " "}


def portable_template(tokenizer: Any, given: Mapping[str, str | None]) -> str:
    """The chat template for a loader that passes it only the `given` special tokens."""
    if not is_chat(tokenizer):
        return ""
    template = tokenizer.get_chat_template()
    for tag, plain in (("generation", "if true"), ("endgeneration", "endif")):  # for training only
        template = re.sub(rf"(\{{%-?\s*){tag}(\s*-?%\}})", rf"\1{plain}\2", template)
    prefix = "".join(
        f"{{% set {name} = {_literal(token)} %}}"
        for name, token in tokenizer.special_tokens_map.items()
        if name in template and given.get(name) != token
    )
    return prefix + with_trimming_done(template) if prefix else template


def with_trimming_done(template: str) -> str:
    """transformers drops the white space around a tag on its own line. Not every loader does."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    parts = []
    for _, kind, text in environment.lex(template):
        if kind == "data":
            parts.append(f"{{{{ {_literal(text)} }}}}")
        elif not kind.startswith(("comment", "raw")):
            parts.append(text if kind == "whitespace" else text.strip())  # a tag's end holds some
    return "".join(parts)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
