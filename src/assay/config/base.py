"""How every section of the config reads what people type."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    model_validator,
)

from assay.errors import AssayError

Item = TypeVar("Item")

MOST_PROBLEMS = 50  # in one message

_NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,98}[A-Za-z0-9_])?")


class KeyProblem(ValueError):
    """A fault in one key of the section that is being checked, on its own or against a model."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class UnknownKey(KeyProblem):
    def __init__(self, typed: str, known: Collection[str]) -> None:
        super().__init__(typed, f"unknown key. {suggest(typed, known)}")
        self.meant = _nearest(typed, known)


class KeyProblems(KeyProblem):
    """Faults in several keys, which get a line each."""

    def __init__(self, problems: list[KeyProblem]) -> None:
        super().__init__(problems[0].key, " ".join(map(str, problems)))
        self.problems = problems


def each_of(problem: KeyProblem) -> list[KeyProblem]:
    return problem.problems if isinstance(problem, KeyProblems) else [problem]


def refuse_all(problems: Iterable[KeyProblem]) -> None:
    """Raise them together, if there are any."""
    if found := list(islice(problems, MOST_PROBLEMS + 1)):
        raise found[0] if len(found) == 1 else KeyProblems(found)


class Faulty(frozenset[str]):
    """The parts that a config is checked without, such as `parity` and `models.mine`.

    A check that reads one of them is not made, since it would blame a key that is sound.
    """

    def touch(self, *keys: str) -> bool:
        """Whether any of these keys is, holds or lies in such a part."""
        return any(
            f"{key}.".startswith(f"{part}.") or part.startswith(f"{key}.")
            for key in keys
            for part in self
        )


SOUND = Faulty()


@contextmanager
def of_key(key: str) -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        raise KeyProblem(key, str(error)) from None


def _nearest(word: str, choices: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    near = _nearest(word, choices := list(choices))
    return f"Did you mean {near}?" if near else f"Use one of: {', '.join(choices)}."


def choose(key: str, typed: Any, choices: Mapping[str, Item]) -> Item:
    if not isinstance(name := _lower(typed), str) or name not in choices:
        raise KeyProblem(key, f"{typed!r:.80} is not supported. {suggest(str(typed), choices)}")
    return choices[name]


def either(names: Iterable[str], word: str = "or") -> str:
    *others, last = names
    return f"{', '.join(others)} {word} {last}" if others else last


def each_once(data: Any) -> Any:
    """Refuse keys that differ in letter case only."""
    seen = set()
    for typed in map(str, data if isinstance(data, dict) else ()):
        if typed.lower() in seen:
            raise KeyProblem(typed, "set twice. Keep one.")
        seen.add(typed.lower())
    return data


class Section(BaseModel):
    """Keys may be in any letter case, an empty value is no value, and no key is ignored."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        own = cls.model_fields
        others = [str(typed) for typed in each_once(data) if str(typed).lower() not in own]
        if others:
            known = dict.fromkeys([*own, *cls.other_keys()])
            refuse_all(UnknownKey(typed, known) for typed in others if typed.lower() not in known)
        return {str(key).lower(): value for key, value in data.items() if value is not None}

    @classmethod
    def other_keys(cls) -> Collection[str]:
        """Those that a runtime or a method declares. They arrive in `model_extra`, unchecked."""
        return ()


class Tagged(Section):
    """A discriminated union that other packages may add to. Making one gives the tag's class."""

    tag: ClassVar[str]

    @classmethod
    def members(cls) -> Mapping[str, type["Tagged"]]:
        raise NotImplementedError

    def check(self) -> None:
        """Raise a `KeyProblem` for keys that do not go together."""

    def __new__(cls, /, **data: Any) -> Self:
        member = cls._member(data)
        assert issubclass(member, cls), f"{member.__name__} is no {cls.__name__}"
        return super().__new__(member)

    @classmethod
    def _member(cls, data: Any) -> type[Any]:
        pairs = data.items() if isinstance(data, dict) else ()
        typed = next((value for key, value in pairs if str(key).lower() == cls.tag), None)
        return cls if typed is None else choose(cls.tag, typed, cls.members())

    @model_validator(mode="wrap")
    @classmethod
    def _as_member(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if (member := cls._member(data)) is not cls:
            return member.model_validate(data)
        made = validate(data)
        made.check()
        return made


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _no_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number. Write a number.")
    return value


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[Item, ...]) -> tuple[Item, ...]:
    if not values:
        raise ValueError("the list is empty. Give it a value, or leave the key out.")
    return tuple(dict.fromkeys(values))


def _folder_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            "this name becomes a folder. Use up to 100 letters, digits, '.', '_' and '-', "
            "with a letter or digit at each end."
        )
    return name


AnyCase = BeforeValidator(_lower)
Name = Annotated[str, AfterValidator(_folder_name)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_booleans)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_booleans)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_booleans)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_no_booleans)]
Fraction = Annotated[Amount, Field(le=1)]
Several = Annotated[tuple[Item, ...], BeforeValidator(listed), AfterValidator(_distinct)]
