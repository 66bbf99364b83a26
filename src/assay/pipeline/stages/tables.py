"""What people read: the cards, the two tables and the page. Each takes milliseconds."""

from pathlib import Path
from typing import Any

from assay import layout
from assay.artifact import CARD
from assay.config import Config, Limits
from assay.model.outline import Outline
from assay.pipeline import Slot, Stage, Work
from assay.pipeline.stages.search import AfterSearch, last_rounds, require_search
from assay.pipeline.stages.variants import OfVariant
from assay.records import VariantManifest
from assay.report.card import split_card, write_card
from assay.report.grid import answering, points, racing_devices, subjects, subjects_of
from assay.report.stored import Failures

_GRID_KEYS = {"batch", "sequence", "prompt", "new_tokens", "warmup", "runs"}
_OUR_STARTS = (
    b"model,variant,runtime,precision,",
    b'{\n "model": ',
    b"# The variants that llm-assay",
)


class Document(Stage):
    form, imports, carries_notes = "document", None, True

    @classmethod
    def stays_on_submit_host(cls, config: Config) -> bool:
        return True

    def work(self, outline: Outline) -> Work:
        return Work()


class Card(OfVariant, Document):
    """Put a variant's measured quality in its model card."""

    name, pattern, log_pattern = "card", layout.CARD, "{model}/cards/{variant}.log"

    def limits(self, is_imported: bool = False) -> dict[tuple[str, str], Limits]:
        """By each device and settings that the variant is verified with."""
        return {
            (one.device, one.settings.for_parity.id): self.config.limits_of(
                self.variant, one.settings, self.model, is_imported
            )
            for one in subjects_of(self.config, self.model, self.wildcards["variant"])
        }

    def parities(self) -> list[Stage]:
        return [self.of(layout.PARITY, device=d, settings=s) for d, s in self.limits()]

    def inputs(self) -> dict[str, Stage]:
        return {"variant": self.of(layout.VARIANT)} | {str(j.output): j for j in self.parities()}

    def settings(self) -> Any:
        """Whether the integers are imported is known only once the variant is built."""
        kinds = (False, True) if self.config.models[self.model].reference else (False,)
        return [limits.model_dump() for kind in kinds for limits in self.limits(kind).values()]

    def is_whole(self) -> bool:
        """A variant that was built again has a card without figures."""
        card = self.of(layout.VARIANT).output / CARD
        return not card.is_file() or split_card(card)[1] == split_card(self.output)[1]

    def run(self, output: Path, slot: Slot) -> None:
        folder, reference = self.of(layout.VARIANT).output, self.config.models[self.model].reference
        is_imported = VariantManifest.read(folder).settings.method == "imported"
        limits = {name: one for (_, name), one in self.limits(is_imported).items()}
        parities = [job.output for job in self.parities()]
        source = self.of(layout.SOURCE, model=reference).output if reference else None
        write_card(folder, parities, limits, output, source)


class Summary(Document, AfterSearch):
    """Tabulate size and quality. Nothing is timed for it."""

    name, pattern, log_pattern = "summary", layout.SUMMARY, "summary.log"

    def rows(self) -> list[Stage]:
        return [
            job
            for one in subjects(self.tried)
            for job in (*self.checks_of(one), self.of(layout.CARD, **one.names))
        ]

    def inputs(self) -> dict[str, Stage]:
        return {str(job.output): job for job in (*self.checkpoints(), *self.rows())}

    def settings(self) -> Any:
        """As text, since the rows follow the config's order."""
        return self.config.model_dump_json(
            exclude={"benchmark": _GRID_KEYS, "answers": True, "goal": True}
        )

    def looks_ours(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(2048)
        return start.startswith(_OUR_STARTS) or b"<title>llm-assay" in start

    def run(self, output: Path, slot: Slot) -> None:
        self.write({})

    def write(self, failures: Failures) -> None:
        from assay.report.tables import write_summary

        write_summary(self.tried, self.output, failures)


class Report(Summary):
    """Tabulate speed, memory, size and quality, and draw them."""

    name, pattern, log_pattern = "report", layout.REPORT, "report.log"
    beside = (layout.PAGE, layout.BEST)

    def rows(self) -> list[Stage]:
        timings = [
            self.of(layout.BENCHMARK, **one.names, batch=str(batch), sequence=str(sequence))
            for one in subjects(self.tried)
            for batch, sequence in points(self.config)
        ]
        answers = [
            self.of(layout.ANSWERS, **one.names | {"settings": one.settings.for_parity.id})
            for one in answering(self.tried)
        ]
        races = [self.of(layout.RACE, device=device) for device in racing_devices(self.tried)]
        tried = [self.of(layout.TRIED)] if self.config.is_searched else []
        return [*super().rows(), *timings, *answers, *races, *tried, self.of(layout.SUMMARY)]

    def settings(self) -> Any:
        return self.config.model_dump_json()

    def write(self, failures: Failures) -> None:
        from assay.report.decision import decide, write_best
        from assay.report.page import write_page
        from assay.report.tables import write_report

        write_report(self.tried, self.output, failures)
        write_best(decide(self.tried, failures), Path(layout.BEST))
        write_page(self.tried, Path(layout.PAGE), failures)


class Tried(Summary):
    """Write the variants that a search tried as a config."""

    name, pattern, log_pattern = "search_config", layout.TRIED, "search.log"

    def rows(self) -> list[Stage]:
        return []

    def check_target(self) -> None:
        require_search(self.config)

    def settings(self) -> Any:
        return self.config.model_dump_json()

    def write(self, failures: Failures) -> None:
        from assay.pipeline.search import write_tried

        write_tried(self.tried, last_rounds(self.config), self.output)
