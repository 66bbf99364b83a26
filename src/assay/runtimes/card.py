"""A variant's model card, as far as it is known before the variant is measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from assay.artifact import BASE_CARDS, LICENCES, SOURCE_CARD
from assay.progress import warn
from assay.records import TokenizerCheck, VariantManifest
from assay.sources.files import FRONT_MATTER

GREEDY = "greedy = dict(do_sample=False, repetition_penalty=1.0)  # whatever the model asks for"
QUALITY = "## Quality"  # the section that the card rule writes again

_CARD = """\
---
{front_matter}---

{title}

Built by llm-assay. `manifest.json` has the source's revision, the settings and the files' hashes.
{licences}{terms}.

## Run it

In this folder, run `{command}`, or:

```python
{snippet}
```

{notes}

{quality}

Not measured yet. The workflow's `card` rule fills this in.
"""
_BOTH_APPLY = "The licences of the adapter and of its base apply"
_TERMS = (*LICENCES, SOURCE_CARD)
_OWN_TOKENIZER = 'tokenizer = AutoTokenizer.from_pretrained(".")'


@dataclass(frozen=True)
class Example:
    """The prompt that a card shows, and the pieces of code that run it."""

    is_chat: bool  # then the prompt goes through the chat template

    @property
    def prompt(self) -> str:
        """Quoted, for Python and for a shell."""
        return '"What is the capital of France?"' if self.is_chat else '"The capital of France is"'

    def command(self, flags: str) -> str:
        raw = "" if self.is_chat else "--raw"
        return " ".join(filter(None, ("assay generate .", self.prompt, raw, flags)))

    def assay(self, arguments: str = "") -> str:
        raw = "" if self.is_chat else ", raw=True"
        return lines(
            "import assay\n",
            f'model = assay.load("."{arguments and ", "}{arguments})',
            f"answer = model.generate({self.prompt}, assay.Options(max_new_tokens=16){raw})",
            "print(answer.text)",
        )

    @property
    def messages(self) -> str:
        return f'messages = [{{"role": "user", "content": {self.prompt}}}]'

    def encoding(self, tensors: str = "") -> str:
        """With transformers' tokenizer."""
        if not self.is_chat:
            return lines(_OWN_TOKENIZER, f"prompt = tokenizer({self.prompt}{tensors}).input_ids")
        return lines(
            _OWN_TOKENIZER,
            self.messages,
            "text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            "tokenize=False)",
            f"prompt = tokenizer(text, add_special_tokens=False{tensors}).input_ids",
        )


def lines(*parts: str) -> str:
    return "\n".join(parts)


def card_text(
    folder: Path, manifest: VariantManifest, command: str, snippet: str, notes: Sequence[str]
) -> str:
    """For a folder that has all its other files."""
    settings = manifest.settings
    fields = _licence(folder) | {
        "pipeline_tag": "text-generation",
        "tags": ["llm-assay", settings.runtime, settings.precision],
    }
    if manifest.revision is not None:  # it is on a hub
        fields["base_model"] = manifest.source
    names = dict.fromkeys(path.name for name in _TERMS for path in sorted(folder.glob(name)))
    return _CARD.format(
        front_matter=yaml.safe_dump(fields, default_flow_style=None, sort_keys=False, width=10_000),
        title=title(manifest),
        licences=_BOTH_APPLY if any(folder.glob(BASE_CARDS)) else "The source's licence applies",
        terms=f": see {', '.join(map(code_span, names))}" if names else "",
        command=command,
        snippet=snippet,
        notes="\n\n".join(notes),
        quality=QUALITY,
    )


def title(manifest: VariantManifest) -> str:
    settings = manifest.settings
    return f"# {code_span(manifest.source)} for {settings.runtime}, {settings.precision}"


def _licence(folder: Path) -> dict[str, Any]:
    """Those of all the source's cards. The hub takes one name and link, so the first are given."""
    cards = [*folder.glob(SOURCE_CARD), *sorted(folder.glob(BASE_CARDS), reverse=True)]
    stated = [fields for path in cards if (fields := _licence_in(path))]
    if not stated:
        return {}
    kinds = list(dict.fromkeys(kind for fields in stated for kind in _listed(fields["license"])))
    named = next((fields for fields in stated if len(fields) > 1), {})
    return named | {"license": kinds if len(kinds) > 1 else stated[0]["license"]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _licence_in(path: Path) -> dict[str, Any]:
    """The fields of a card, as far as the hub would accept them in its folder."""
    found = FRONT_MATTER.match(path.read_text(encoding="utf-8-sig", errors="replace"))
    try:
        stated = yaml.safe_load(found[1]) if found else None
    except (yaml.YAMLError, ValueError, RecursionError):
        warn("the front matter of the model's README.md is not YAML, so its license is not copied.")
        return {}
    if not isinstance(stated, dict):
        return {}
    kind, name, link = (stated.get(key) for key in ("license", "license_name", "license_link"))
    kinds = _listed(kind)
    if not (kinds and all(_fits(one, r"[^`]{1,200}") for one in kinds)):
        return {}
    fields = {"license": kind}
    if _fits(name, r"[\w.+ -]{1,200}"):
        fields["license_name"] = name
    # A base's file may have given up its name to the adapter's.
    files = {file.name for file in path.parent.iterdir()} if path.name == SOURCE_CARD else set()
    if _fits(link, r"https?://[^\s`]{1,2000}") or (
        isinstance(link, str) and link.removeprefix("./") in files
    ):
        fields["license_link"] = link
    return fields


def _fits(value: object, pattern: str) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(re.fullmatch(pattern, value))


def tokenizer_note(check: TokenizerCheck, if_withheld: str) -> str:
    """`if_withheld` says what the loader then does with the folder."""
    if check.status == "checked":
        return (
            f"The tokenizer was checked in {check.loader} {check.version}. On a set of varied "
            "texts and chats, it gave the ids and the text that transformers gives."
        )
    if check.status == "unchecked":
        return (
            f"{check.loader} was not available when this folder was built, so its tokenizer is "
            "untested on this model. Use transformers' tokenizer with it."
        )
    return (
        f"**Use transformers' tokenizer with {check.loader}.** Its own tokenizer is withheld, "
        f"since it differs from transformers': {code_span(f'it {check.fault}')}. {if_withheld}."
    )


def code_span(text: str) -> str:
    """`text` as Markdown's code, whatever it holds."""
    fence, pad = "`" * (text.count("`") + 1), " " * ("`" in text)
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"
