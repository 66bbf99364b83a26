"""The workflow: what a stage is, which jobs are due, and how they run.

A stage is a subclass of `Stage`, and an instance of it is one job. Its Snakemake rule, its key and
its resources all derive from the class. Planning imports no ML framework, so a stage imports what
it computes with inside `run`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any, ClassVar, Literal, NamedTuple

from assay import layout
from assay.config import Config
from assay.model.outline import Outline
from assay.records import MANIFEST, Record

Form = Literal["folder", "record", "document", "temporary"]
# The heaviest that a job imports: transformers without torch is "tokenizer". Jobs of one kind
# start from the same process, and one of no kind runs within Snakemake.
Imports = Literal["arrays", "tokenizer", "torch"] | None
# What consumers can see of an artifact: the hash of each file, and each field as `#name`.
Contents = Mapping[str, Any]

STAGES: dict[str, type["Stage"]] = {}  # by their pattern in `layout`


class Slot(NamedTuple):
    """What a job was given to run on, and whether the user forced it."""

    threads: int = 1
    device: str = "cpu"
    is_forced: bool = False


class Work(NamedTuple):
    """What a job asks of a machine. `resources` adds the libraries and the margins."""

    held_bytes: float = 0
    written_bytes: float = 0
    tokens: float = 0  # through the whole model as a prompt; see `STEP`


STEP = 10  # tokens of a prompt that take as long as one step of decoding


class Stage(ABC):
    name: ClassVar[str]  # of its rule
    pattern: ClassVar[str]  # of its output
    log_pattern: ClassVar[str]  # under results/logs
    # Raise it when the same settings and inputs give another output. Its jobs then run again.
    version: ClassVar[int] = 1

    form: ClassVar[Form] = "folder"
    record: ClassVar[type[Record]] = Record  # what a job of the form "record" writes
    beside: ClassVar[tuple[str, ...]] = ()  # the further outputs of a document
    unkeyed: ClassVar[tuple[str, ...]] = ()  # the inputs that it needs, but that decide nothing
    carries_notes: ClassVar[bool] = False  # whether it repeats its inputs' licences and names
    takes_users_files: ClassVar[bool] = True  # in its folder, where no consumer would read them
    is_timed: ClassVar[bool] = False
    is_half_serial: ClassVar[bool] = False  # for a small model, so two at a time finish sooner
    is_checkpoint: ClassVar[bool] = False  # whether its output decides which other jobs there are

    def __init_subclass__(cls) -> None:
        if "pattern" in vars(cls):
            STAGES[cls.pattern] = cls

    def __init__(self, config: Config, wildcards: Mapping[str, str]) -> None:
        self.config = config
        self.wildcards = {name: wildcards[name] for name in wildcards_in(self.pattern)}
        self.output = Path(self.pattern.format(**self.wildcards))

    def of(self, pattern: str, **wildcards: str) -> "Stage":
        """The job that makes `pattern`, with this job's wildcards unless others are given."""
        return STAGES[pattern](self.config, self.wildcards | wildcards)

    @property
    def model(self) -> str:
        return self.wildcards["model"]

    @property
    def source(self) -> Path:
        return Path(layout.SOURCE.format(model=self.model))

    @property
    def products(self) -> list[Path]:
        """The paths that a rule or a target may name. A consumer waits for the last."""
        if self.form == "folder":
            return [self.output, self.output / MANIFEST]
        return [self.output, *map(Path, self.beside)]

    @property
    def log(self) -> Path:
        return Path(layout.LOGS, self.log_pattern.format(**self.wildcards))

    def check_target(self) -> None:  # noqa: B027  (most wildcards are settled by the config)
        """Refuse an output that fits the pattern, but that the config does not have."""

    # What its key is made of.

    def inputs(self) -> dict[str, "Stage"]:
        """The jobs whose outputs it reads, each by its role."""
        return {"source": self.of(layout.SOURCE)}

    def checkpoints(self) -> Iterator["Stage"]:
        """Those that must have run, each before the next is asked for, for `inputs` to be known."""
        return iter(())

    def reads(self, role: str, name: str) -> bool:
        """Whether this file or field of an input can change the output."""
        return True

    def settings(self) -> Any:
        """As JSON: all that decides the output, but for the wildcards, inputs and files."""
        return None

    def files(self) -> Sequence[Path]:
        """Those that it reads and no stage writes, such as the user's."""
        return ()

    def notes(self) -> Any:
        """As JSON: what it writes down beside its result, and no consumer computes with."""
        return None

    # What becomes of its output.

    def contents(self, listed: Contents) -> Contents:
        """Of those that its manifest lists."""
        return listed

    def is_whole(self) -> bool:
        """Beyond the hashes of its own files."""
        return True

    def looks_ours(self, path: Path) -> bool:
        """Of a document's file whose hash is not known."""
        return True

    @property
    def is_repeatable(self) -> bool:
        """Whether the same key is sure to give the same contents."""
        return False

    @property
    def is_shelved(self) -> bool:
        """Whether its output is kept when another replaces it, because it takes long to make."""
        return False

    # Where it runs.

    @classmethod
    def rules(cls, config: Config) -> dict[str, dict[str, list[str]]]:
        """The name of each of its rules, with the wildcards' values that the rule is for."""
        return {cls.name: {}}

    @classmethod
    def stays_on_submit_host(cls, config: Config) -> bool:
        return False

    @property
    def imports(self) -> Imports:
        return "arrays"

    @property
    def modules(self) -> tuple[str, ...]:
        """Those that `run` will import. The process that it starts from imports them, once."""
        return ()

    @property
    def device(self) -> str:
        """`auto` stands for a GPU if there is one that torch can use."""
        return self.wildcards.get("device", "cpu")

    @property
    def gpus(self) -> int:
        """If its device is one."""
        return 1

    @property
    def threads(self) -> int | None:
        """None for as many as there are."""
        return 1

    def parts(self) -> list["Stage"]:
        """Of a job that spans models: jobs of one model each, whose work it does in turn."""
        return []

    def work(self, outline: Outline) -> Work:
        """Most stages go through a model one layer or table at a time."""
        return Work(largest_part_bytes(outline))

    @abstractmethod
    def run(self, output: Path, slot: Slot) -> None:
        """Write to `output`, which takes the place of `self.output` once it is whole."""


@cache
def wildcards_in(pattern: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(pattern) if name]


def largest_part_bytes(outline: Outline) -> int:
    """Of a layer or a table, in fp32."""
    return 4 * max(sum(m.outputs * m.inputs for m in part) for part in outline.parts)
