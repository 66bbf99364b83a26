"""From YAML files to a `Config`, or to messages that name the key and the remedy."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from assay.config import Config
from assay.config.base import MOST_PROBLEMS, Faulty, KeyProblem, UnknownKey, each_of, suggest
from assay.config.text import read_text
from assay.errors import AssayError, redact

MOST_CHARACTERS, DEEPEST, MOST_VALUES = 256_000, 20, 100_000

# Text pasted from a web page has no-break spaces, which YAML takes for letters.
_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,{\[ -]))\xa0+|\xa0+$", re.MULTILINE)
_NAMED = ("models", "variants", "tasks")  # sections whose entries are checked one by one
_REMEDIES = {
    "'\\t'": "Use spaces, not tabs.",
    "'`'": "Remove the ``` lines around the settings.",
    "alias": "Put quotes around text that starts with *.",
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so `1.10` stays a name and `1e-3` counts."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._values = 0, 0
        self._extents: dict[int, tuple[int, int]] = {}  # of each finished node: values and depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts what an alias stands for without following it."""
        line, is_alias = self.peek_event().start_mark.line + 1, self.check_event(yaml.AliasEvent)  # type: ignore[no-untyped-call]
        before, self._depth = self._values, self._depth + 1
        node: Any = super().compose_node(parent, index) if self._depth <= DEEPEST else None
        self._depth -= 1
        if is_alias and id(node) in self._extents:
            self._values += self._extents[id(node)][0]
        elif node is not None and not is_alias:
            self._values += 1
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            inner = [part for pair in inner for part in pair] if node.id == "mapping" else inner
            depth = 1 + max((self._extents[id(part)][1] for part in inner), default=0)
            self._extents[id(node)] = self._values - before, depth
        # An alias within its own anchor is not finished, and would be endlessly deep.
        if id(node) not in self._extents or self._depth + self._extents[id(node)][1] > DEEPEST:
            raise AssayError(f"line {line} is nested over {DEEPEST} levels deep. Flatten it.")
        if self._values > MOST_VALUES:
            raise AssayError(
                f"line {line}: with its aliases written out, the config has over {MOST_VALUES:,} "
                "values. Use fewer."
            )
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, Hashable):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise AssayError(f"line {line}: {key.value} is set twice. Keep one.")
                seen.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # as PyYAML's own types fail
            line, tag = node.start_mark.line + 1, node.tag.rpartition(":")[2]
            raise AssayError(f"line {line}: that is no !!{tag}. Leave the tag out.") from None


class ConfigError(AssayError):
    """One line for each problem. `rest` is the config without its `faulty` parts, if it has one."""

    def __init__(
        self, lines: Iterable[str], rest: Config | None = None, faulty: Iterable[str] = ()
    ) -> None:
        self.lines, self.rest, self.faulty = list(dict.fromkeys(lines)), rest, Faulty(faulty)
        more = ["There are more problems. Correct these first."] * (len(self.lines) > MOST_PROBLEMS)
        super().__init__(redact("\n".join(self.lines[:MOST_PROBLEMS] + more)))


class _Problem(NamedTuple):
    path: list[str]  # of keys
    message: str
    meant: str | None = None
    is_unknown: bool = False

    @property
    def key(self) -> str:
        return ".".join(self.path)


def load_config(
    paths: Sequence[Path], overrides: Mapping[str, Any] | None = None, where: str | None = None
) -> Config:
    """Later files, then `overrides`, replace single keys of the earlier ones."""
    data: dict[str, Any] = {}
    for layer in [*map(read_yaml, paths), _with_nulls(overrides or {})]:
        data = _merge(data, layer)
    return _validated(data, where or origin(paths, overrides))


def _validated(data: dict[str, Any], where: str) -> Config:
    """A fault hides the checks that come after it, so the config is checked again without it.

    An unknown key is read as the one that it resembles. Any other fault takes its entry or its
    section out.
    """
    lines: dict[str, None] = {}
    faulty: set[str] = set()
    while len(lines) <= MOST_PROBLEMS:
        try:
            config = Config.model_validate(data, context=Faulty(faulty))
        except ValidationError as error:
            found = [problem for details in error.errors() for problem in _explain(details)]
        else:
            if lines:
                raise ConfigError(lines, config, faulty)
            return config
        lines |= dict.fromkeys(f"{where}: {one.key}: {one.message}" for one in found)
        before, found = (data, len(faulty)), found[:MOST_PROBLEMS]
        for problem in found:
            data = _corrected(data, problem.path, problem.meant) if problem.is_unknown else data
        if data == before[0]:
            for problem in found:
                data = _without(data, problem.key, faulty)
        if (data, len(faulty)) == before:
            break
    raise ConfigError(lines)


def _typed(data: Any, key: str) -> Any:
    """The key of `data` that was read as `key`."""
    keys = [*data] if isinstance(data, Mapping) else []
    return key if key in keys else next((k for k in keys if str(k).lower() == key.lower()), key)


def _corrected(data: Any, path: list[str], meant: str | None) -> Any:
    """A copy, since YAML's aliases share what they name."""
    if not isinstance(data, dict) or (key := _typed(data, path[0])) not in data:
        return data
    if path[1:]:
        return data | {key: _corrected(data[key], path[1:], meant)}
    rest = {other: value for other, value in data.items() if other != key}
    return rest | {meant: data[key]} if meant and _typed(rest, meant) not in rest else rest


def _without(data: dict[str, Any], key: str, faulty: set[str]) -> dict[str, Any]:
    """Without the entry or the section that `key` lies in, which is added to `faulty`."""
    name = key.partition(".")[0].lower()
    section = data.get(typed := _typed(data, name))
    if any(f"{key}.".startswith(f"{part}.") for part in faulty):
        return data
    if name not in _NAMED:
        faulty.add(name)
        return {other: value for other, value in data.items() if other != typed}
    entries = section if isinstance(section, dict) else {}
    holders = [entry for entry in entries if f"{key}.".startswith(f"{name}.{entry}.")]
    if not holders:
        faulty.add(name)
        return data | {typed: {}}
    faulty.add(f"{name}.{(holder := max(holders, key=lambda entry: len(str(entry))))}")
    return data | {typed: {entry: value for entry, value in entries.items() if entry != holder}}


def origin(paths: Sequence[Path], overrides: Mapping[str, Any] | None) -> str:
    """What to call the config in a message."""
    return " + ".join([path.name for path in paths] + (["--config"] if overrides else []))


def read_yaml(path: Path) -> dict[str, Any]:
    text = _PASTED_SPACES.sub(lambda run: " " * len(run[0]), read_text(path, MOST_CHARACTERS))
    try:
        data = yaml.load(text, _Loader)
    except AssayError as error:
        raise AssayError(f"{path.name}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = next(
            (
                remedy
                for found, remedy in _REMEDIES.items()
                if found in f"{error.context} {error.problem}"
            ),
            "Check the indentation, colons, brackets and quotes up to there.",
        )
        raise AssayError(f"{path.name}: line {line}: {error.problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise AssayError(f"{path.name}: line {line} has a control character. Remove it.") from None
    if not isinstance(data, dict):
        raise AssayError(f"{path.name} holds no settings. It needs `models:` and `variants:`.")
    return data


def _merge(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    spellings = {str(key).lower(): key for key in base}
    for typed, value in layer.items():
        key = spellings.pop(str(typed).lower(), typed)
        is_section = isinstance(base.get(key), Mapping) and isinstance(value, Mapping | None)
        merged[key] = _merge(base[key], value or {}) if is_section else value
    return merged


def _with_nulls(value: Any) -> Any:
    """Snakemake leaves every scalar within a `--config` value as text."""
    if isinstance(value, Mapping):
        return {key: _with_nulls(inner) for key, inner in value.items()}
    return None if value in ("", "null", "~") else value


_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "dict": "`key: value` pairs",
    "model": "`key: value` pairs",
}


def _explain(details: ErrorDetails) -> Iterator[_Problem]:
    keys = [str(part) for part in details["loc"] if part != "[key]" and not isinstance(part, int)]
    kind, context = details["type"], details.get("ctx", {})
    value = "nothing" if details["input"] is None else f"{details['input']!r:.80}"
    if isinstance(error := context.get("error"), KeyProblem):
        for one in each_of(error):
            unknown = (one.meant, True) if isinstance(one, UnknownKey) else (None, False)
            yield _Problem([*keys, one.key], str(one), *unknown)
        return
    if kind == "value_error":
        message = str(error)
    elif kind == "missing":
        message = "this key is required. Add it."
    elif kind == "literal_error":
        choices = re.findall(r"'([^']+)'", context["expected"])
        message = f"{value} is not supported. {suggest(str(details['input']), choices)}"
    elif kind == "greater_than_equal":
        message = f"{value} is too small. Use {context['ge']} or more."
    elif kind == "less_than_equal":
        message = f"{value} is too large. Use {context['le']} or less."
    elif expected := _EXPECTED.get(kind.split("_")[0]):
        message = f"got {value}. Write {expected}."
    else:
        message = f"got {value}. {details['msg']}."
    yield _Problem(keys, message)
