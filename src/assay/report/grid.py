"""What the config asks to have measured, and where each result is kept."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

from assay import layout
from assay.config import Config, Settings
from assay.records import MANIFEST


@dataclass(frozen=True)
class Subject:
    """A variant of a model, run in one way. It is one row of the summary."""

    model: str
    variant: str
    device: str
    settings: Settings

    @property
    def names(self) -> dict[str, str]:
        return vars(self) | {"settings": self.settings.id}

    @property
    def id(self) -> str:
        return "/".join(self.names.values())

    @property
    def manifest(self) -> Path:
        return Path(layout.VARIANT.format(**self.names), MANIFEST)

    @property
    def parity(self) -> Path:
        return Path(layout.PARITY.format(**self.names | {"settings": self.settings.for_parity.id}))

    @property
    def answers(self) -> Path:
        return Path(layout.ANSWERS.format(**self.names | {"settings": self.settings.for_parity.id}))

    def benchmark(self, batch: int, sequence: int) -> Path:
        return Path(layout.BENCHMARK.format(**self.names, batch=batch, sequence=sequence))


def subjects(config: Config) -> list[Subject]:
    names = ((model, name) for model in config.models for name in config.variants_of(model))
    return [subject for model, name in names for subject in subjects_of(config, model, name)]


def subjects_of(config: Config, model: str, name: str) -> list[Subject]:
    variant = config.variants[name]
    return [
        Subject(model, name, device, settings)
        for device in config.devices_of(variant)
        for settings in config.settings_of(variant)
    ]


def answering(config: Config) -> list[Subject]:
    """The first way of running each variant, which answers the config's prompts."""
    first: dict[tuple[str, str], Subject] = {}
    for subject in subjects(config) if config.answers.prompts else ():
        first.setdefault((subject.model, subject.variant), subject)
    return list(first.values())


def racing_devices(config: Config) -> list[str]:
    return list(dict.fromkeys(one.device for one in subjects(config)))


def points(config: Config) -> list[tuple[int, int]]:
    return list(product(config.benchmark.batch, config.benchmark.sequence))
