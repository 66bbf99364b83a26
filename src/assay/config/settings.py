"""How a runtime runs a variant. A config gives lists of values, and each combination is a row."""

import hashlib
import itertools
import json
import math
from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, Field

from assay.config.base import Count, KeyProblem, Section, Several, each_once, either
from assay.config.registry import runtimes

DEFAULT = "default"  # the id when the config chooses nothing
NOT_PROFILED = "A timed job is never profiled. Ask for the profile target."


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


Option = Several[Annotated[str, BeforeValidator(_as_text)]]


class Sweep(Section):
    """Runtime settings. Each takes a value or a list. A runtime adds its own in a subclass."""

    model_config = ConfigDict(extra="allow")

    speed_only: ClassVar[tuple[str, ...]] = ("threads", "speculate")  # parity ignores these
    # The runtime's own names, in lower case, for what a setting or the workflow decides, each with
    # its remedy. None if it takes no options at all.
    taken_options: ClassVar[dict[str, str] | None] = None

    threads: Several[Count] | None = None
    speculate: Several[bool] | None = None
    """Guess tokens from the text so far, and verify several in one step."""
    options: Annotated[dict[str, Option], BeforeValidator(each_once)] = Field(default_factory=dict)
    """Any other option of the runtime, by its own name for it."""

    @staticmethod
    @cache
    def members() -> Mapping[str, type["Sweep"]]:
        fields = {name: one.variant.model_fields["settings"] for name, one in runtimes().items()}
        return {name: type(field.default) for name, field in fields.items()}

    @classmethod
    @cache
    def other_keys(cls) -> Collection[str]:
        keys = {key: None for sweep in cls.members().values() for key in sweep.model_fields}
        return [key for key in keys if key not in Sweep.model_fields]

    @classmethod
    def takes(cls, key: str) -> bool:
        return cls.taken_options is not None if key == "options" else key in cls.model_fields

    def check(self) -> None:
        for key, values in self:
            if values != {} and not self.takes(key):
                takers = [name for name, sweep in self.members().items() if sweep.takes(key)]
                raise KeyProblem(
                    f"settings.{key}",
                    f"only {either(takers, 'and')} can take this setting. Leave it out.",
                )
        for name in self.options:
            if remedy := (self.taken_options or {}).get(name.lower()):
                raise KeyProblem(f"settings.options.{name}", f"this option is taken. {remedy}")

    @property
    def size(self) -> int:
        """Of `combinations`, but for the threads."""
        named = (values for key, values in self if values and key not in ("options", "threads"))
        return math.prod(map(len, (*named, *self.options.values())))

    def combinations(self) -> list["Settings"]:
        named = {key: values for key, values in self if values and key != "options"}
        return [
            Settings(**chosen, options=options or None)
            for chosen in _product(named)
            for options in _product(self.options)
        ]


def _product(lists: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


class Settings(Section):
    """One combination. Each key of any runtime's `Sweep` is an attribute, None if not chosen."""

    model_config = ConfigDict(extra="allow")

    threads: int | None = None
    speculate: bool | None = None
    options: dict[str, str] | None = None

    @classmethod
    def other_keys(cls) -> Collection[str]:
        return Sweep.other_keys()

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self.other_keys():
            raise AttributeError(f"no runtime has the setting {key}")
        return (self.model_extra or {}).get(key)

    @property
    def chosen(self) -> dict[str, Any]:
        """In one order, however they were given."""
        given = {key: value for key, value in self if value not in (None, {})}
        order = ("threads", "speculate", *self.other_keys(), "options")
        return {key: given[key] for key in order if key in given}

    @property
    def id(self) -> str:
        """Its name in paths and rows. An option may hold any text, so options are hashed."""
        values = self.chosen
        if self.options:
            encoded = json.dumps(self.options, sort_keys=True).encode()
            values["options"] = hashlib.sha256(encoded).hexdigest()[:8]
        return "+".join(f"{key}-{value}".lower() for key, value in values.items()) or DEFAULT

    @property
    def for_parity(self) -> Self:
        """Without what changes speed alone, so that such a sweep is verified once."""
        unseen = {key for sweep in Sweep.members().values() for key in sweep.speed_only}
        return type(self)(**{key: value for key, value in self if key not in unseen})
