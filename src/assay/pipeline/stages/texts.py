"""The texts that a model is calibrated, verified and timed on, as its token ids."""

from pathlib import Path
from typing import Any

from assay import artifact, layout
from assay.config import Config, Settings
from assay.config.sections import BUILT_IN_PROMPTS, CalibrationSection, ParitySection
from assay.config.text import user_path
from assay.errors import AssayError
from assay.measure.memory import sampling_batch, session_bytes
from assay.model.outline import Outline
from assay.pipeline import STEP, Imports, Slot, Stage, Work
from assay.pipeline.stages.weights import SAMPLER, sampler_recipe
from assay.records import ModelRecord, TextsManifest
from assay.sources.documents import parse_address
from assay.sources.files import runs_own_code


class Tokenizing(Stage):
    """A stage that loads the model's tokenizer, and not the model."""

    @property
    def imports(self) -> Imports:
        return "torch" if runs_own_code(self.source) else "tokenizer"

    def work(self, outline: Outline) -> Work:
        return Work()


class Texts(Tokenizing):
    """Tokenize the user's text, or have the model write its own."""

    name, pattern, log_pattern = "texts", layout.TEXTS, "{model}/texts/{purpose}.log"
    unkeyed = ("graph", "weights")  # the build that writes a text follows from the source
    is_shelved, modules = True, ("assay.measure.texts",)

    @property
    def section(self) -> CalibrationSection | ParitySection:
        return self.config.texts[self.wildcards["purpose"]]

    def inputs(self) -> dict[str, Stage]:
        if self.section.text is not None:
            return super().inputs()
        weights = self.of(layout.WEIGHTS, recipe=sampler_recipe().name)
        return super().inputs() | {"graph": self.of(layout.OPTIMIZED), "weights": weights}

    def settings(self) -> Any:
        text = self.section
        named = self.files()[0].name if self.files() else text.text
        return text_settings(named, text.samples, text.length, text.column)

    def files(self) -> list[Path]:
        text = self.section.text
        return [] if text is None or parse_address(text) else [user_path(text)]

    @classmethod
    def stays_on_submit_host(cls, config: Config) -> bool:
        is_on_hub = any(parse_address(one.text or "") for one in config.texts.values())
        return is_on_hub and config.cluster.download_on_submit_host

    @property
    def threads(self) -> int | None:
        return None if self.section.text is None else 1

    def work(self, outline: Outline) -> Work:
        if (text := self.section).text is not None:
            return Work()
        batch = min(sampling_batch(outline, text.length), text.samples)
        held = session_bytes(SAMPLER, outline, batch, text.length, Settings())
        return Work(held, outline.parameters, text.samples * text.length * (1 + STEP / batch))

    def run(self, output: Path, slot: Slot) -> None:
        from assay.measure import texts

        text, made = self.section, {role: job.output for role, job in self.inputs().items()}
        size = text.samples, text.length
        if text.text is None:
            build, purpose = (made["graph"], made["weights"]), self.wildcards["purpose"]
            texts.sample_texts(self.source, *build, purpose, *size, slot.threads, output)
        else:
            texts.read_texts(self.source, text.text, text.column, *size, output)


def text_settings(text: str | None, samples: int, length: int, column: str | None) -> Any:
    return {"text": text, "samples": samples, "length": length, "column": text and column}


class Overlap(Stage):
    """Check that a model's two texts share no passage."""

    name, pattern, log_pattern = "overlap", layout.OVERLAP, "{model}/texts/overlap.log"
    form = "record"

    def inputs(self) -> dict[str, Stage]:
        texts = {purpose: self.of(layout.TEXTS, purpose=purpose) for purpose in self.config.texts}
        return super().inputs() | texts

    def work(self, outline: Outline) -> Work:
        return Work()

    def run(self, output: Path, slot: Slot) -> None:
        from assay.sources.samples import read_tokens, shared_passage

        calibration, parity = (self.inputs()[role].output for role in ("calibration", "parity"))
        rows = read_tokens(parity).tolist(), read_tokens(calibration).tolist()
        if passage := shared_passage(*rows):
            from assay.sources.tokenizer import load_tokenizer

            names = [TextsManifest.read(folder).settings.text for folder in (calibration, parity)]
            raise AssayError(
                f"calibration.text ({names[0]}) and parity.text ({names[1]}) share text, which "
                f"would flatter the quantizer: {load_tokenizer(self.source).decode(passage)!r}. "
                "Remove it from one of them."
            )
        ModelRecord(kind="overlap", **artifact.origin(self.source)).write(output)


class Prompts(Tokenizing):
    """Tokenize the text that timed prompts are cut from, so that no timed process has to."""

    name, pattern, log_pattern = "prompts", layout.PROMPTS, "{model}/prompts.log"

    def settings(self) -> Any:
        return user_path(self.config.benchmark.prompt).name

    def files(self) -> list[Path]:
        prompt = self.config.benchmark.prompt
        return [] if prompt in BUILT_IN_PROMPTS else [user_path(prompt)]

    def run(self, output: Path, slot: Slot) -> None:
        from assay.measure.texts import write_prompts

        write_prompts(self.source, self.config.benchmark.prompt, output)
