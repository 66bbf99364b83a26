"""The tokenizers of ChatGLM and the first Qwen as `tokenizer.json`, without their own code."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from assay.errors import AssayError, describe
from assay.sources import read_json, write_json
from assay.sources.files import QWEN_RANKS

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_LETTERS = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}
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
    path = source / QWEN_RANKS if (source / QWEN_RANKS).exists() else source / "tokenizer.model"
    if not path.exists():
        return
    settings = _optional(source / "tokenizer_config.json")
    chat: str | None
    try:
        if path.name == QWEN_RANKS:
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
    write_json(folder / "tokenizer_config.json", own | {"chat_template": chat})
    stops = {"eos_token_id": list(map(tokenizer.token_to_id, ends))}
    write_json(
        folder / "generation_config.json", _optional(source / "generation_config.json") | stops
    )
    for stale in ("tokenizer.model", QWEN_RANKS, "special_tokens_map.json", "added_tokens.json"):
        (folder / stale).unlink(missing_ok=True)


def _qwen(path: Path) -> tuple[Tokenizer, str, Sequence[str]]:
    tokenizer = _from_ranks(path, digits=1)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([*_QWEN, *(f"<|extra_{n}|>" for n in range(205))])
    return tokenizer, _QWEN_CHAT, _QWEN


def _glm4(path: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, str | None, Sequence[str]]:
    tokenizer = _from_ranks(path, digits=3)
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


def _from_ranks(path: Path, digits: int) -> Tokenizer:
    """From tiktoken's file, in which each line has a token's bytes and its id."""
    lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    ids = {byte_level(base64.b64decode(token, validate=True)): int(rank) for token, rank in lines}
    if sorted(ids.values()) != list(range(max(len(ids), 256))):
        raise ValueError("some ids are missing")
    merges = _merges(sorted(ids, key=ids.__getitem__))
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(_WORDS % digits), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_pieces(path: Path) -> Tokenizer:
    """From a SentencePiece model."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(path.read_bytes())
    rules, pieces = model.normalizer_spec, model.pieces
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ValueError("it is not a BPE model")
    ordinary = [piece for piece in pieces if piece.type == piece.NORMAL]
    merges = _merges([piece.piece for piece in sorted(ordinary, key=lambda piece: -piece.score)])
    ids = {piece.piece: number for number, piece in enumerate(pieces)}
    whole = [piece.piece for piece in pieces if piece.type == piece.USER_DEFINED]
    unknown = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=bool(whole), **unknown))
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*back, decoders.Strip(" ", int(rules.add_dummy_prefix))])
    return tokenizer


def _merges(tokens: Sequence[str]) -> list[tuple[str, str]]:
    """Each way to make each token from two others. The earlier tokens are made first."""
    known = set(tokens)
    halves = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    return [pair for pair in halves if known.issuperset(pair)]


def _with_start(tokenizer: Tokenizer) -> Tokenizer:
    ids = [(token, tokenizer.token_to_id(token)) for token in _GLM_START]
    tokenizer.post_processor = processors.TemplateProcessing([*_GLM_START, "$A"], None, ids)
    return tokenizer


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
