"""What the config asks to have measured, and where each result is kept."""

from dataclasses import dataclass
from pathlib import Path

from assay import layout
from assay.artifact import MANIFEST
from assay.config import Config, Settings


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
    def manifest(self) -> Path:
        return Path(layout.VARIANT.format(**self.names), MANIFEST)

    @property
    def parity(self) -> Path:
        return Path(layout.PARITY.format(**self.names | {"settings": self.settings.for_parity.id}))

    def benchmark(self, batch: int, sequence: int) -> Path:
        return Path(layout.BENCHMARK.format(**self.names, batch=batch, sequence=sequence))


def subjects(config: Config) -> list[Subject]:
    return [
        Subject(model, name, device, settings)
        for model in config.models
        for name, variant in config.variants_of(model).items()
        for device in config.devices_of(variant)
        for settings in config.settings_of(variant)
    ]


def points(config: Config) -> list[tuple[int, int]]:
    """Each batch with each sequence."""
    return [(b, s) for b in config.benchmark.batch for s in config.benchmark.sequence]
