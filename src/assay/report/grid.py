"""What the config asks to have measured, and where each result is kept."""

from dataclasses import asdict, dataclass
from pathlib import Path

from assay import layout
from assay.artifact import MANIFEST
from assay.config import Config


@dataclass(frozen=True)
class Subject:
    """A variant of a model, run in one way. It is one row of the summary."""

    model: str
    variant: str
    device: str
    settings: str

    @property
    def manifest(self) -> Path:
        return Path(layout.VARIANT.format(**asdict(self)), MANIFEST)

    @property
    def parity(self) -> Path:
        return Path(layout.PARITY.format(**asdict(self)))

    def benchmark(self, batch: int, sequence: int) -> Path:
        return Path(layout.BENCHMARK.format(**asdict(self), batch=batch, sequence=sequence))


def subjects(config: Config) -> list[Subject]:
    return [
        Subject(model, name, device, layout.DEFAULT_SETTINGS)
        for model in config.models
        for name, variant in config.variants_of(model).items()
        for device in config.devices_of(variant)
    ]


def points(config: Config) -> list[tuple[int, int]]:
    """Each batch with each sequence."""
    return [(b, s) for b in config.benchmark.batch for s in config.benchmark.sequence]
