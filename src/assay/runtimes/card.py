"""A variant's model card, as far as it is known before the variant is measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from assay.artifact import TOKENIZER_MODULE
from assay.progress import warn
from assay.runtimes.tokenizer_check import Check
from assay.sources.files import BASE_CARDS, FRONT_MATTER, LICENCES, SOURCE_CARD

_GREEDY = "greedy = dict(do_sample=False, repetition_penalty=1.0)  # whatever the model asks for"
_PIPELINE = 'pipeline = openvino_genai.LLMPipeline(".", "CPU", INFERENCE_PRECISION_HINT="f32")'
_ENDING = "greedy |= dict(eos_token_id={0}, stop_token_ids={{{0}}})"
_OWN_TOKENIZER = 'tokenizer = AutoTokenizer.from_pretrained(".")'


@dataclass(frozen=True)
class Snippets:
    is_chat: bool  # then the prompt goes through the chat template
    has_tokenizer: bool  # whether the GenAI library's own tokenizer passed its check
    stand_in: int | None  # for the end token of a model that has none

    @property
    def prompt(self) -> str:
        """Quoted, for Python and for a shell."""
        return '"What is the capital of France?"' if self.is_chat else '"The capital of France is"'

    def command(self, flags: str) -> str:
        raw = "" if self.is_chat else "--raw"
        return " ".join(filter(None, ("assay generate .", self.prompt, raw, flags)))

    def assay(self, arguments: str = "") -> str:
        raw = "" if self.is_chat else ", raw=True"
        return _lines(
            "import assay\n",
            f'model = assay.load("."{arguments and ", "}{arguments})',
            f"answer = model.generate({self.prompt}, assay.Options(max_new_tokens=16){raw})",
            "print(answer.text)",
        )

    def transformers(self, dtype: str) -> str:
        return _lines(
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
            f'model = AutoModelForCausalLM.from_pretrained(".", dtype="{dtype}")',
            self._encoding(', return_tensors="pt"'),
            _GREEDY,
            "mask = prompt.new_ones(prompt.shape)",
            "tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=16, **greedy)",
            "print(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))",
        )

    def onnx_genai(self) -> str:
        imports, skip = ["import onnxruntime_genai as og"], ""
        if not self.has_tokenizer:
            imports.append("from transformers import AutoTokenizer")
            encoding, skip = [self._encoding()], ", skip_special_tokens=True"
        elif self.is_chat:
            imports.insert(0, "import json\n")
            encoding = [
                "tokenizer = og.Tokenizer(model)",
                self._messages,
                "prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages)))",
            ]
        else:
            encoding = [
                "tokenizer = og.Tokenizer(model)",
                'tokenizer.update_options(add_special_tokens="true")  # for any start token',
                f"prompt = tokenizer.encode({self.prompt})",
            ]
        return _lines(
            *imports,
            '\nmodel = og.Model(".")',
            *encoding,
            "settings = og.GeneratorParams(model)",
            "settings.set_search_options(max_length=len(prompt) + 16)",
            "generator = og.Generator(model, settings)",
            "generator.append_tokens(prompt)",
            "while not generator.is_done():",
            "    generator.generate_next_token()",
            f"print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]{skip}))",
        )

    def openvino_genai(self) -> str:
        if self.has_tokenizer:
            return _lines(
                "import openvino_genai\n",
                _PIPELINE,
                _GREEDY,
                f"settings = dict(max_new_tokens=16, apply_chat_template={self.is_chat}, **greedy)",
                f"print(pipeline.generate({self.prompt}, **settings))",
            )
        return _lines(
            "import openvino\nimport openvino_genai\nfrom transformers import AutoTokenizer\n",
            _PIPELINE,
            self._encoding(', return_tensors="np"'),
            _GREEDY,
            *([] if self.stand_in is None else [_ENDING.format(self.stand_in)]),
            "result = pipeline.generate(openvino.Tensor(prompt), max_new_tokens=16, **greedy)",
            "print(tokenizer.decode(result.tokens[0], skip_special_tokens=True))",
        )

    @property
    def _messages(self) -> str:
        return f'messages = [{{"role": "user", "content": {self.prompt}}}]'

    def _encoding(self, tensors: str = "") -> str:
        """With transformers' tokenizer."""
        if not self.is_chat:
            return _lines(_OWN_TOKENIZER, f"prompt = tokenizer({self.prompt}{tensors}).input_ids")
        return _lines(
            _OWN_TOKENIZER,
            self._messages,
            "text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            "tokenize=False)",
            f"prompt = tokenizer(text, add_special_tokens=False{tensors}).input_ids",
        )


def _lines(*lines: str) -> str:
    return "\n".join(lines)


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


def card_text(
    folder: Path, manifest: dict[str, Any], command: str, snippet: str, notes: Sequence[str]
) -> str:
    """For a folder that has all its other files."""
    settings = manifest["settings"]
    fields = _licence(folder) | {
        "pipeline_tag": "text-generation",
        "tags": ["llm-assay", settings["runtime"], settings["precision"]],
    }
    if manifest["revision"] is not None:  # it is on a hub
        fields["base_model"] = manifest["source"]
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


def title(manifest: dict[str, Any]) -> str:
    settings = manifest["settings"]
    return f"# {code_span(manifest['source'])} for {settings['runtime']}, {settings['precision']}"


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


def tokenizer_note(check: Check, folder: Path) -> str:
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
    how = (
        f"`{TOKENIZER_MODULE}` keeps it from loading"
        if (folder / TOKENIZER_MODULE).exists()
        else "The folder has no tokenizer models, so a pipeline takes and gives token ids only"
    )
    return (
        f"**Use transformers' tokenizer with {check.loader}.** Its own tokenizer is withheld, "
        f"since it differs from transformers': {code_span(f'it {check.fault}')}. {how}."
    )


def code_span(text: str) -> str:
    """`text` as Markdown's code, whatever it holds."""
    fence, pad = "`" * (text.count("`") + 1), " " * ("`" in text)
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"
