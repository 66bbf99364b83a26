"""What decides a task of lm-evaluation-harness, as far as that shows without importing it."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from importlib import metadata
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from assay.config.base import KeyProblem, of_key
from assay.config.tasks import TaskSection
from assay.config.text import read_text, user_path

_MOST_FILES, _MOST_CHARACTERS = 2000, 2**20
_YAML = (".yaml", ".yml")
_FUNCTION = "!function"  # the tag by which a task's file imports Python


def check_harness_task(task: TaskSection) -> None:
    if (library := find_spec("lm_eval")) is None:
        raise KeyProblem(
            "lm_eval",
            "lm-evaluation-harness is not installed. Run pip install 'llm-assay[lm-eval]'.",
        )
    if int(metadata.version("datasets").partition(".")[0]) < 4:
        raise KeyProblem(
            "lm_eval", "this datasets would run a data set's script. Run pip install 'datasets>=4'."
        )
    for path in (files := task_files(task)):
        if not path.is_file():
            raise KeyProblem(
                "include_path",
                f"a task reads {path}, which is no file. Its path starts from {Path.cwd()}.",
            )
    own = [path for path in files if path.suffix in _YAML]
    _check_name(task.lm_eval or "", own, Path(library.origin or "").with_name("tasks"))


def _check_name(name: str, own: list[Path], shipped: Path) -> None:
    """A name that no file has is mistyped. The job finds out whether another is a task's."""
    word = re.compile(rb"(?<![\w-])%b(?![\w-])" % re.escape(name.encode()))

    def is_in(paths: Iterable[Path]) -> bool:
        return any(word.search(path.read_bytes()) for path in paths)

    if is_in(chain(own, shipped.glob(f"{re.split('[^a-z0-9]', name)[0]}*/*.yaml"))):
        return
    every = [path for path in shipped.rglob("*yaml") if path.is_file()]
    if not is_in(every):
        near = get_close_matches(name.lower(), [path.stem for path in (*own, *every)], n=1)
        hint = f"Did you mean {near[0]}?" if near else "Run lm-eval ls tasks for the names."
        raise KeyProblem("lm_eval", f"there is no task {name:.80}. {hint}")


def task_files(task: TaskSection) -> list[Path]:
    """The user's: those in `include_path`, and the local data and the files that they name."""
    if task.include_path is None:
        return []
    folder = user_path(task.include_path)
    visible = (
        path
        for path in folder.rglob("*")
        if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
    )
    files = sorted(islice(filter(Path.is_file, visible), _MOST_FILES + 1))
    if len(files) > _MOST_FILES or user_path("results").resolve().is_relative_to(folder.resolve()):
        raise KeyProblem(
            "include_path",
            f"{folder} holds results/ or over {_MOST_FILES:,} files. Name a smaller folder.",
        )
    waiting = [path for path in files if path.suffix in _YAML]
    if not waiting:
        raise KeyProblem("include_path", f"{folder} is no folder with a .yaml file. Name one.")
    seen = set(waiting)
    while waiting:
        keys = _keys(path := waiting.pop(), task)
        for name in _texts(keys.get("include")):
            files.append(included := path.parent / name)
            if included.is_file() and included.resolve() not in seen:
                seen.add(included.resolve())
                waiting.append(included.resolve())
        files += _local_data(keys)
    return list(dict.fromkeys(files))


def _keys(path: Path, task: TaskSection) -> dict[str, Any]:
    with of_key("include_path"):
        text = read_text(path, _MOST_CHARACTERS)
    try:
        tags = {getattr(event, "tag", None) for event in yaml.parse(text, yaml.BaseLoader)}
        keys = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        why = " ".join(str(error).split())
        raise KeyProblem("include_path", f"{path} is not valid YAML ({why}). Repair it.") from None
    if _FUNCTION in tags and not task.trust_code:
        raise KeyProblem(
            "include_path",
            f"{path} runs Python, by {_FUNCTION}. If you trust it, add trust_code: true.",
        )
    return keys if isinstance(keys, dict) else {}


def _local_data(keys: dict[str, Any]) -> Iterator[Path]:
    """A task that has no data set of the hub names its files to a reader, such as `json`."""
    arguments = keys.get("dataset_kwargs")
    if keys.get("dataset_path") in ("json", "csv", "parquet", "text") and isinstance(
        arguments, dict
    ):
        start = Path(str(arguments.get("data_dir") or "."))
        for name in _texts(arguments.get("data_files")):
            if "://" not in name:
                path = start / user_path(name)
                root = Path(path.anchor)
                yield from sorted(root.glob(str(path.relative_to(root)))) or [path]


def _texts(value: Any, depth: int = 2) -> Iterator[str]:
    """Of one, a list, or a list for each split."""
    if isinstance(value, str):
        yield from filter(None, [value])
    elif depth and isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner, depth - 1)
