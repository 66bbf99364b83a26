"""Texts on which two tokenizers of one vocabulary tend to differ."""

from typing import Any

TEXTS = (
    "The capital of France is",
    " a leading space",
    "  two  spaces   and more    ",
    "Line one\nline two\n\n\tindented\r\n",
    "\nA leading newline",
    "def fib(n):\n    if n < 2:\n        return n  # it's done\n",
    "In 2024, 1234567 + 89.5 = 1,234,656.5   7 (about 12%)",
    "I'm sure they'll say: \"DON'T!\" ... Isn't it , odd ?",
    "水的沸点是100度。こんにちは、世界 안녕하세요",
    "Привет, мир! مرحبا नमस्ते",
    "ok 🙂 👍🏽 ❤️",
    "Café naïve Ångström, Straße",
    "Cafe\u0301 with a combining accent",
    "\ufb01ne \uff21\uff22 x\u00b2\u00a0\u2026",  # what NFKC changes
    "https://example.com/a_b?c=1&d=2 <b>{x}</b>",
    "x",
)


def can_encode(tokenizer: Any, text: str) -> bool:
    """A vocabulary without an unknown token has no ids for a text that it does not cover."""
    try:
        tokenizer(text, verbose=False)
    except Exception:  # the tokenizers library raises the base class
        return False
    return True
