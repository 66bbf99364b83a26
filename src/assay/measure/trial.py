"""One variant, with one set of runtime settings, at one grid point."""

import random
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from assay import artifact
from assay.artifact import read_manifest, read_record
from assay.config import Point, Settings
from assay.gpus import Gpu, gpus_of
from assay.measure.machine import graphics_cards, hardware, logical_cpus, usable_memory_bytes
from assay.measure.memory import least_bytes
from assay.model import read_outline
from assay.runtimes import open_session, runtime_of
from assay.session import Rows, Session, SessionSettings

DEVICE_NAME = "device_name"  # among a session's settings, if its runtime knows


def ranks_of(variant: Path) -> int:
    return artifact.read_manifest(variant)["settings"].get("tensor_parallel", 1)


def gpus_for(variant: Path, device: str) -> list[Gpu]:
    return gpus_of(device, ranks_of(variant))


def conditions(
    variant: Path, device: str, threads: int, settings: dict[str, str]
) -> dict[str, Any]:
    settings = dict(settings)
    names = [f"{g.name}, {g.total_bytes / 1e9:.0f} GB" for g in gpus_for(variant, device)]
    names += [settings.pop(DEVICE_NAME)] if DEVICE_NAME in settings else []
    if device != "cpu" and not names:
        names = graphics_cards()
    return {
        "runtime_settings": settings,
        "threads": threads,
        "hardware": hardware(names),
        "versions": artifact.versions(runtime_of(variant).libraries),
    }


LINES = "lines.json"  # a text's tokens, line by line, and the tokens that start a prompt


def prompts_for(point: Point, vocabulary: int, text: Path | None) -> list[list[int]]:
    """Row `n` starts at line `n` of the text and reads on, round and round. No text: seeded ids."""
    if text is None:
        seeded = random.Random(0)
        return [seeded.choices(range(vocabulary), k=point.sequence) for _ in range(point.batch)]
    record = read_record(text / LINES)
    rows = []
    for row in range(point.batch):
        lines = islice(cycle(record["lines"]), row, None)
        rows.append(
            list(islice(chain(record["start"], chain.from_iterable(lines)), point.sequence))
        )
    return rows


class Trial(BaseModel):
    model_config = ConfigDict(frozen=True)

    variant: Path
    point: Point
    cores: int  # the job's, which are its threads unless the settings say otherwise
    settings: Settings = Settings()
    text: Path | None = None  # the prompts' artifact; none for synthetic prompts

    @property
    def threads(self) -> int:
        return self.settings.threads or (
            logical_cpus() if self.settings.hyper_threading else self.cores
        )

    @property
    def _fed(self) -> int:
        """Tokens per row. The last new one is chosen, but never fed."""
        return self.point.sequence + self.point.new_tokens - 1

    def obstacle(self) -> str | None:
        """Why it cannot run."""
        context, point = read_outline(self.variant).context, self.point
        if self._fed > context:
            return (
                f"{point.sequence} prompt and {point.new_tokens} new tokens exceed the model's "
                f"context of {context}."
            )
        static = read_manifest(self.variant)["settings"].get("static")
        if static and self._fed > static["context"]:
            return (
                f"{point.sequence} prompt and {point.new_tokens} new tokens would roll the static "
                f"context of {static['context']}, which is less work than the other variants do."
            )
        if self.threads > logical_cpus():
            return f"{self.threads} threads exceed the {logical_cpus()} CPUs that it may use."
        needed, usable = least_bytes(self.variant, point, self.settings), usable_memory_bytes()
        holder = "this machine"
        if gpus := gpus_for(self.variant, point.device):
            usable, holder = sum(gpu.total_bytes for gpu in gpus), point.device
        if needed > usable:
            return (
                f"the weights, the cache and the prompt need at least {needed / 1e9:.1f} GB, "
                f"and {holder} has {usable / 1e9:.1f} GB."
            )
        return None

    def prompts(self) -> Rows:
        return prompts_for(self.point, read_outline(self.variant).vocabulary, self.text)

    def open(self, scratch: Path, profile: bool = False) -> Session:
        """A session that has nothing left to compile."""
        point = self.point
        settings = SessionSettings(
            point.device,
            self.threads,
            self._fed,
            self.settings,
            scratch,
            profile,
            fixed_shapes=True,
        )
        session = open_session(self.variant, settings)
        session.prepare(point.batch, self._fed)
        return session
