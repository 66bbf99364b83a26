"""The two CSV files. Their columns are public; docs/report.md defines each."""

from pathlib import Path

from assay.artifact import write_csv
from assay.config import Config
from assay.report.rows import Failures, report_rows, summary_rows

_SUBJECT = (
    "model",
    "variant",
    "runtime",
    "precision",
    "exporter",
    "method",
    "group_size",
    "device",
    "settings",
)
_POINT = ("batch", "sequence", "new_tokens", "prompt")
_STATUS = ("status", "reason")
_SPEED = (
    "decode_tokens_per_s",
    "decode_p90_tokens_per_s",
    "decode_spread",
    "decode_speedup",
    "first_token_ms",
    "first_token_p90_ms",
    "first_token_spread",
    "first_token_speedup",
    "prompt_tokens_per_s",
    "load_ms",
    "read_ms",
    "compile_ms",
    "peak_memory_mb",
    "gpu_memory_mb",
    "cpu_percent",
    "python_percent",
    "runs",
)
_SIZE_AND_QUALITY = (
    "size_mb",
    "bits_per_weight",
    "kl_mean",
    "kl_p99",
    "top1_agreement",
    "perplexity_ratio",
    "max_logit_diff",
    "kl_cached",
    "kl_ragged",
    "path_kl",
    "parity_model",
    "parity_text",
    "parity_tokens",
)
_CONDITIONS = (
    "compute",
    "runtime_settings",
    "threads",
    "hardware",
    "versions",
    "source",
    "revision",
    "tokenizer",
)

SUMMARY_COLUMNS = (*_SUBJECT, *_STATUS, *_SIZE_AND_QUALITY, *_CONDITIONS)
REPORT_COLUMNS = (*_SUBJECT, *_POINT, *_STATUS, *_SPEED, *_SIZE_AND_QUALITY, *_CONDITIONS)


def write_summary(config: Config, output: Path, failures: Failures | None = None) -> None:
    write_csv(summary_rows(config, failures or {}), SUMMARY_COLUMNS, output)


def write_report(config: Config, output: Path, failures: Failures | None = None) -> None:
    write_csv(report_rows(config, failures or {}), REPORT_COLUMNS, output)
