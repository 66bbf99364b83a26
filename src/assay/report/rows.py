"""From the records on disk to the rows of the two tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from assay.artifact import ERROR, Record, read_record
from assay.config import Config, Limits
from assay.config.text import with_names, without_folders
from assay.errors import AssayError
from assay.report.grid import Subject, points, subjects


def breaches(figures: Mapping[str, float], limits: Limits) -> list[str]:
    found = []
    for name, limit in limits.model_dump(exclude_none=True).items():
        is_floor = name == "top1_agreement"
        if not (figures[name] >= limit if is_floor else figures[name] <= limit):
            side = "under" if is_floor else "over"
            found.append(f"{name} {figures[name]:.4g} is {side} its limit of {limit:g}")
    return found


Row = dict[str, Any]
# Why each of these files was not made. One that lies on disk is from an earlier config.
Failures = Mapping[Path, str]
WITHHELD = "withheld"


def load(path: Path, failures: Failures) -> Record | str:
    """A record, or why there is none. The logs keep the folders that a reason leaves out."""
    if path in failures:
        return without_folders(failures[path])
    try:
        record = read_record(path)
    except AssayError as error:
        return without_folders(str(error))
    return without_folders(record[ERROR]) if ERROR in record else record


def summary_rows(config: Config, failures: Failures) -> list[Row]:
    return [summary_row(config, subject, failures) for subject in subjects(config)]


def report_rows(config: Config, failures: Failures) -> list[Row]:
    rows = []
    for subject in subjects(config):
        summary = summary_row(config, subject, failures)
        for batch, sequence in points(config):
            point = {
                "batch": batch,
                "sequence": sequence,
                "new_tokens": config.benchmark.new_tokens,
                "prompt": Path(config.benchmark.prompt).name,
            }
            rows.append(_timed(summary | point, subject, failures))
    _add_speedups(rows)
    return rows


def summary_row(config: Config, subject: Subject, failures: Failures) -> Row:
    variant, model = config.variants[subject.variant], config.models[subject.model]
    row: Row = subject.names | {
        "runtime": variant.runtime,
        "precision": variant.precision,
        "exporter": None if variant.route == "assay" else variant.route,
        "method": variant.quantizer.method if variant.quantizer else None,
        "source": model.name,
        "parity_model": config.reference_of(subject.model),
        "runtime_settings": _pairs(_asked(subject)),
        "threads": subject.settings.threads,
    }
    if isinstance(manifest := load(subject.manifest, failures), str):
        return row | {"status": "error", "reason": manifest}
    row |= {
        "revision": manifest["revision"],
        "exporter": manifest.get("exporter"),
        "method": manifest["settings"].get("method"),
        "group_size": manifest["settings"].get("group_size"),
        "size_mb": manifest["size_bytes"] / 1e6,
        "bits_per_weight": manifest["size_bytes"] * 8 / manifest["parameters"],
        "tokenizer": _tokenizer(manifest.get("tokenizer")),
    }
    if isinstance(parity := load(subject.parity, failures), str):
        return row | {"status": "error", "reason": parity}
    over = breaches(parity["figures"], config.limits_of(variant, subject.settings, subject.model))
    return {
        **row,
        **_measured(parity, subject),
        "parity_text": with_names(parity["text"]["text"]),
        "parity_tokens": parity["text"]["samples"] * parity["text"]["length"],
        "status": "over_limit" if over else "ok",
        "reason": "; ".join(over),
    }


def _tokenizer(check: Record | None) -> str | None:
    """Only a folder that a GenAI library loads has a check."""
    if check is None or check["status"] != WITHHELD:
        return check["status"] if check else None
    return (
        f"{WITHHELD}: the tokenizer of {check['loader']} {check['fault']}. "
        "Use transformers' tokenizer with it, as the variant's card says."
    )


def _timed(row: Row, subject: Subject, failures: Failures) -> Row:
    if isinstance(record := load(subject.benchmark(row["batch"], row["sequence"]), failures), str):
        return _with_status(row, "error", record)
    if "skipped" in record:
        return _with_status(row, "skipped", without_folders(record["skipped"]))
    return row | _measured(record, subject) | {"runs": len(record["samples"])}


def _with_status(row: Row, status: str, reason: str) -> Row:
    """The graver status stands, with both reasons."""
    gravest = max(row["status"], status, key=("ok", "skipped", "over_limit", "error").index)
    reasons = dict.fromkeys(filter(None, (row["reason"], reason)))
    return row | {"status": gravest, "reason": "; ".join(reasons)}


def _asked(subject: Subject) -> dict[str, str]:
    """The config's settings, but for `threads`, which has a column."""
    named = subject.settings.model_dump(exclude={"threads", "options"}, exclude_none=True)
    return {key: str(value).lower() for key, value in named.items()} | (
        subject.settings.options or {}
    )


def _measured(record: Record, subject: Subject) -> Row:
    # A parity record serves every value of the settings that change speed alone.
    settings = record["runtime_settings"] | _asked(subject)
    if subject.settings.cache_halves:
        settings["cache_precision"] = record["runtime_settings"]["cache_precision"]
    threads = settings.pop("threads", record["threads"])  # OpenVINO may use fewer than it is given
    return {
        **record["figures"],
        "compute": settings.pop("compute"),
        "runtime_settings": _pairs(settings),
        "threads": subject.settings.threads or int(threads),
        "hardware": record["hardware"],
        "versions": _pairs(record["versions"]),
    }


def _pairs(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={with_names(value)}" for name, value in values.items())


def _add_speedups(rows: list[Row]) -> None:
    """Over the first PyTorch row that did the same work with the same hardware and threads."""

    def conditions(row: Row) -> tuple[Any, ...]:
        return tuple(
            row[k] for k in ("model", "device", "batch", "sequence", "hardware", "threads")
        )

    timed = [row for row in rows if "decode_tokens_per_s" in row]
    baselines = {conditions(row): row for row in reversed(timed) if row["runtime"] == "pytorch"}
    for row in timed:
        if baseline := baselines.get(conditions(row)):
            row["decode_speedup"] = row["decode_tokens_per_s"] / baseline["decode_tokens_per_s"]
            row["first_token_speedup"] = baseline["first_token_ms"] / row["first_token_ms"]
