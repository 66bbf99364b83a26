"""The tokenizers of ChatGLM and the first Qwen as `tokenizer.json`, without their own code."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers, processors
from transformers.convert_slow_tokenizer import SpmConverter, TikTokenConverter, bytes_to_unicode

from assay.errors import AssayError, describe
from assay.sources import read_json, read_optional_json, write_json
from assay.sources.files import TOKEN_LISTS, TOKENIZER_CONFIG
from assay.sources.token_ids import GENERATION_CONFIG

_LETTERS = bytes_to_unicode()
_QWEN_RANKS = "qwen.tiktoken"
# ChatGLM2 and 3 spell the last two without brackets, which would cut them out of ordinary words.
_CHATGLM = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM_START = ("[gMASK]", "<sop>")
_QWEN = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

_CHATGLM2_CHAT = (
    "[gMASK]<sop>{% set turn = namespace(n=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set turn.n = turn.n + 1 %}"
    "{{ '[Round %d]\\n\\n问：%s\\n\\n答：' % (turn.n, m.content) }}"  # noqa: RUF001
    "{% else %}{{ m.content + '\\n\\n' }}{% endif %}{% endfor %}"
)
_CHATGLM3_CHAT = (
    "[gMASK]<sop>{% for m in messages %}{{ '<|' + m.role + '|>\\n ' + m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_QWEN_CHAT = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def convert_tokenizer(source: Path, folder: Path) -> None:
    """Write the tokenizer's files and the end tokens. A source that has none gives none."""
    path = source / _QWEN_RANKS if (source / _QWEN_RANKS).exists() else source / "tokenizer.model"
    if not path.exists():
        return
    settings = read_optional_json(source / TOKENIZER_CONFIG)
    chat: str | None
    try:
        if path.name == _QWEN_RANKS:
            tokenizer, chat, ends = _qwen(path)
        elif re.match(rb"[\w+/=]+ \d+\r?\n", path.read_bytes()):
            tokenizer, chat, ends = _glm4(path, settings)
        else:
            name = read_json(source / "config.json").get("_name_or_path")
            tokenizer, chat, ends = _chatglm(path, f"{settings} {name}")
    except AssayError:
        raise
    except Exception as error:  # the tokenizers library raises the base class
        raise AssayError(f"{path} is damaged ({describe(error)}). Download it again.") from None
    tokenizer.save(str(folder / "tokenizer.json"))
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": ends[0]}
    write_json(folder / TOKENIZER_CONFIG, own | {"chat_template": chat})
    stops = {"eos_token_id": list(map(tokenizer.token_to_id, ends))}
    write_json(folder / GENERATION_CONFIG, read_optional_json(source / GENERATION_CONFIG) | stops)
    for stale in ("tokenizer.model", _QWEN_RANKS, *TOKEN_LISTS):
        (folder / stale).unlink(missing_ok=True)


def _qwen(path: Path) -> tuple[Tokenizer, str, Sequence[str]]:
    converter = _Ranks(path)
    converter.pattern = converter.pattern.replace(r"\p{N}{1,3}", r"\p{N}")  # each digit is a word
    tokenizer = converter.converted()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([*_QWEN, *(f"<|extra_{n}|>" for n in range(205))])
    return tokenizer, _QWEN_CHAT, _QWEN


def _glm4(path: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, str | None, Sequence[str]]:
    tokenizer = _Ranks(path).converted()
    added = {int(n): own["content"] for n, own in settings.get("added_tokens_decoder", {}).items()}
    tokenizer.add_special_tokens([added[number] for number in sorted(added)])
    ends = ("<|endoftext|>", "<|user|>", "<|observation|>")
    if {*ends, *_GLM_START} - set(added.values()) or any(
        tokenizer.token_to_id(token) != number for number, token in added.items()
    ):
        raise AssayError(
            f"the added tokens in tokenizer_config.json do not belong to {path}. "
            "Download both again."
        )
    return _with_start(tokenizer), settings.get("chat_template"), ends


def _chatglm(path: Path, description: str) -> tuple[Tokenizer, str, Sequence[str]]:
    tokenizer = _from_pieces(path)
    # The two generations have the same config and the same pieces.
    is_third = "<|user|>" in description or "chatglm3" in description.lower()
    tokenizer.add_special_tokens([*_CHATGLM, *(_ROLES if is_third else ())])
    if is_third:
        return _with_start(tokenizer), _CHATGLM3_CHAT, ("</s>", "<|user|>", "<|observation|>")
    return _with_start(tokenizer), _CHATGLM2_CHAT, ("</s>",)


def byte_level(data: bytes) -> str:
    """As a byte-level vocabulary spells these bytes."""
    return data.decode("latin-1").translate(_LETTERS)


class _Ranks(TikTokenConverter):  # type: ignore[misc]
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Each line has a token's bytes and its id. transformers would need tiktoken for this."""
        lines = filter(None, map(bytes.split, Path(tiktoken_url).read_bytes().splitlines()))
        ids = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if sorted(ids.values()) != list(range(max(len(ids), 256))):
            raise ValueError("some ids are missing")
        return ids


def _from_pieces(path: Path) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ValueError("it is not a BPE model")
    ids = {piece.piece: number for number, piece in enumerate(model.pieces)}
    return SpmConverter.build_tokenizer_from_spm_proto(model, ids)


def _with_start(tokenizer: Tokenizer) -> Tokenizer:
    ids = [(token, tokenizer.token_to_id(token)) for token in _GLM_START]
    tokenizer.post_processor = processors.TemplateProcessing([*_GLM_START, "$A"], None, ids)
    return tokenizer
