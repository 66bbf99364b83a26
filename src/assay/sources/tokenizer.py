"""A model's own tokenizer."""

from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from assay.errors import AssayError, describe
from assay.sources import read_optional_json, write_json
from assay.sources.built_in_texts import TEXTS, can_encode
from assay.sources.chat_template import ChatTemplate, ControlTokens
from assay.sources.documents import Messages
from assay.sources.files import TOKENIZER_CONFIG, require_tokenizer, runs_own_code

_ATTEMPTS = 3
_PART = 32_768  # characters that are counted at a time; a tokenizer takes 200 bytes for each
_SEAM = 64  # tokens; more than a cut adds to a text's count
_GEMMA = ("gemma2", "gemma3_text")
# AutoTokenizer takes torch and three seconds to import. For a model of these types, it only loads
# the class that the tokenizer names, which takes neither.
_AS_NAMED = {
    "TokenizersBackend": ("llama", "mistral", "qwen3", "phi3", "glm", "glm4", "gpt2", *_GEMMA),
    "GPT2Tokenizer": ("llama", "gpt2"),
    "Qwen2Tokenizer": ("qwen2", "qwen3"),
    "GemmaTokenizer": _GEMMA,
}

_template, _controls = lru_cache(2)(ChatTemplate), lru_cache(2)(ControlTokens)


class TooLongError(AssayError):
    """Found without tokenizing all of the text."""

    def __init__(self, most: int) -> None:
        super().__init__(
            f"the prompt has over {most} tokens, and the context holds {most}. "
            "Shorten it, or ask for a larger context."
        )


def load_tokenizer(folder: Path, own_code: bool = False) -> Any:
    """`own_code` is for a source that has no manifest yet to say so."""
    require_tokenizer(folder)  # transformers would make an empty one rather than fail
    try:
        loader = getattr(import_module("transformers"), _class_name(folder))
        return loader.from_pretrained(folder, trust_remote_code=own_code or runs_own_code(folder))
    except Exception as error:  # the tokenizers library raises the base class
        raise AssayError(
            f"the model's tokenizer does not load ({describe(error)}). "
            "Put a working tokenizer.json in its folder, or if it needs its own code and you trust "
            "that, give the model trust_remote_code: true."
        ) from None


def _class_name(folder: Path) -> str:
    config, own = (read_optional_json(folder / name) for name in ("config.json", TOKENIZER_CONFIG))
    name = str(own.get("tokenizer_class")).replace("PreTrainedTokenizerFast", "TokenizersBackend")
    is_usual = "auto_map" not in own and "model_name" not in config
    types = _AS_NAMED.get(name := name.removesuffix("Fast"), ())
    return name if is_usual and config.get("model_type") in types else "AutoTokenizer"


def keep_tokenizer(original: Any, folder: Path, own_code: bool) -> None:
    """Make the folder's tokenizer stay `original`, which it was under another config.json.

    transformers chooses the tokenizer's class by the model's type, and a class replaces steps of
    tokenizer.json with its own.
    """
    now, expected = load_tokenizer(folder, own_code), _behaviour(original)
    if _pipeline(now) == _pipeline(original) and _behaviour(now) == expected:
        return
    if original.is_fast:
        original.backend_tokenizer.save(str(folder / "tokenizer.json"))
        settings = (
            read_optional_json(path := folder / TOKENIZER_CONFIG) | original.special_tokens_map
        )
        write_json(path, settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
        now = load_tokenizer(folder, own_code)
    if _behaviour(now) != expected:
        raise AssayError(
            f"transformers reads the vision model's tokenizer as {type(original).__name__}, and "
            f"for its text model alone as {type(now).__name__}, which gives other ids. Save the "
            "text model with a tokenizer that suits its model_type, and name that."
        )


def _pipeline(tokenizer: Any) -> str | None:
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None


def _behaviour(tokenizer: Any) -> tuple[object, ...]:
    texts = [*TEXTS, f"a{tokenizer.eos_token}b {tokenizer.eos_token} c"]
    rows = [tokenizer(t, verbose=False)["input_ids"] for t in texts if can_encode(tokenizer, t)]
    return rows, list(map(tokenizer.decode, rows)), tokenizer.bos_token_id, tokenizer.eos_token_id


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer begins each text with."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)]


def encode_text(tokenizer: Any, text: str, raw: bool, most: int | None = None) -> list[int]:
    """With the start token. Unless it is `raw`, a control token in it stays text.

    A text of far over `most` tokens is refused. One that is closer is left to the caller.
    """
    _check_length(tokenizer, text, most)
    if raw:
        return tokenizer(text, verbose=False)["input_ids"]
    return _controls(tokenizer).encode(text, framed=True)


def encode_chat(
    tokenizer: Any,
    messages: Messages,
    add_generation_prompt: bool,
    fixed_date: bool = True,
    most: int | None = None,
) -> list[int]:
    """Only the template writes control tokens. `most` is as in `encode_text`."""
    if not tokenizer.chat_template:
        raise AssayError("the model has no chat template to format messages with. Use plain text.")
    template = _template(tokenizer, tokenizer.get_chat_template())
    render = partial(
        template.render, add_generation_prompt=add_generation_prompt, fixed_date=fixed_date
    )
    for _ in range(_ATTEMPTS):
        text = render(messages)
        _check_length(tokenizer, text, most)
        if (own := template.own_tokens(messages, text, render)) is not None:
            return template.controls.encode(text, own)
    raise AssayError(
        "the model's chat template writes another text each time, so its control tokens cannot be "
        "told from a message's. Remove the time or the random choice from the template."
    )


def _check_length(tokenizer: Any, text: str, most: int | None) -> None:
    """By tokens, since no count of characters is too many for a tokenizer that drops spaces."""
    if most is None or len(text) <= _PART:
        return
    least = 0
    for start in range(0, len(text), _PART):
        part = tokenizer(text[start : start + _PART], add_special_tokens=False, verbose=False)
        least += max(len(part["input_ids"]) - _SEAM, 0)
        if least > most:
            raise TooLongError(most)
