"""The comparison as Markdown, and every entry's figures at every point as CSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median, quantiles

from assay import layout
from assay.report.csv_file import write_csv
from comparison.entries import ENTRIES, HEATS
from comparison.results import DECODE, FIRST, Estimate, Results

_GENAI = ("genai-int4", "genai-k-quant")
_NNCF = ("nncf", "nncf-fp32", "nncf-sdpa")
_PYTORCH = ("eager-fp32", "eager-bf16", "compiled-fp32", "compiled-bf16")
# What is led, by whom, over whom, and the goals for decoding and for the first token.
_LEADS = (
    ("ORT GenAI", "onnx", _GENAI, 1.2, 1.2),
    ("OpenVINO GenAI", "openvino", _NNCF, 1.2, 1.1),
    ("llama.cpp Q4_0, on ONNX Runtime", "onnx", ("q4_0",), 1.2, 1.2),
    ("llama.cpp Q4_0, on OpenVINO", "openvino", ("q4_0",), 1.2, 1.2),
    ("the best PyTorch, on ONNX Runtime", "onnx", _PYTORCH, 4, None),
)


def write_tables(models: list[str], markdown: Path, table: Path) -> None:
    results = [Results(model) for model in models]
    first = results[0].heats["short"]
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    columns = zip(*(list(_checks(result)) for result in results), strict=True)
    checks = [[*cells[0][:2], *(cell[2] for cell in cells)] for cells in columns]
    parts = [f"{first['hardware']}; {first['threads']} threads. {versions}."]
    parts += ["## Against the goals", _markdown(["Figure", "Goal", *models], checks)]
    for result in results:
        parts += [f"## {result.model}", _entries(result)]
    markdown.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    rows = [row for result in results for row in _rows(result)]
    write_csv(rows, list(rows[0]), table)


def _checks(result: Results) -> Iterator[tuple[str, str, str]]:
    for peer, ours, peers, decode_goal, first_goal in _LEADS:
        yield _at_least(
            f"Decoding over {peer}", result.lead("short", DECODE, ours, peers), decode_goal
        )
        yield _at_least("The same after 512 tokens", result.lead("long", DECODE, ours, peers), None)
        yield _at_least("First token at 512", result.lead("long", FIRST, ours, peers), first_goal)
        if peers != _PYTORCH:
            own, theirs = result.quality(ours), min(result.quality(p)["kl_mean"] for p in peers)
            yield _at_most("Our KL ÷ the peer's lowest", own["kl_mean"] / theirs, 1)
    for peer, ours, peers, *_ in _LEADS[:2]:
        for heat, point in (("batch4", "batch 4"), ("batch16", "batch 16"), ("context", "2,048")):
            yield _at_least(
                f"Decoding over {peer} at {point}", result.lead(heat, DECODE, ours, peers), 1
            )
        yield _at_least("First token at 2,048", result.lead("context", FIRST, ours, peers), 1)

    shares = zip(result.rates("short", "onnx"), result.limits("onnx"), strict=True)
    yield _at_least("Decoding ÷ the bandwidth limit", Estimate.of([a / b for a, b in shares]), 0.5)
    for ours in ("onnx", "openvino"):
        python = result.samples("short", ours, lambda t: 100 - 100 * t["native_s"] / t[DECODE])
        yield _at_most(f"Python's percent of a step, {ours}", median(python), 5)
    for ours, peers in (("onnx", _GENAI), ("openvino", _NNCF), ("openvino-lean", _NNCF)):
        least = min(result.peak_memory_mb("long", peer) for peer in peers)
        ratio = result.peak_memory_mb("long", ours) / least
        yield _at_most(f"Peak memory ÷ its GenAI's, {ours}", ratio, 1)
    for figure, unit, goal in (("seconds", "s", 0.5), ("memory_mb", "MB", 0.33)):
        own, theirs = (median(r[who][figure] for r in result.costs) for who in ("ours", "genai"))
        ratio = median(r["ours"][figure] / r["genai"][figure] for r in result.costs)
        name, wanted, cell = _at_most(f"Building int4 ÷ GenAI's builder, in {unit}", ratio, goal)
        yield name, wanted, f"{cell}: {own:.4g} and {theirs:.4g}"
    yield from _agreement(result)


def _agreement(result: Results) -> Iterator[tuple[str, str, str]]:
    """The medians may differ by no more than the two spreads' halves together."""
    with Path(layout.REPORT).open(encoding="utf-8") as file:
        report = {
            row["variant"]: row for row in csv.DictReader(file) if row["model"] == result.model
        }
    for name in ("onnx", "openvino"):
        row, rates = report[ENTRIES[name].artifact], result.rates("short", name)
        own, (slow, *_, fast) = float(row["decode_tokens_per_s"]), quantiles(rates, n=10)
        allowed = (fast - slow + own * float(row["decode_spread"])) / 2
        cell = f"{own:.0f} and {median(rates):.0f}, ±{allowed:.0f}"
        agrees = abs(own - median(rates)) <= allowed
        yield f"Tokens/s in the report and here, {name}", "agree", _marked(cell, agrees)


def _at_least(name: str, ratio: Estimate, goal: float | None) -> tuple[str, str, str]:
    met = goal is None or ratio.middle >= goal
    return name, f"≥ {goal}" if goal else "", _marked(f"{ratio:.2f}", met)


def _at_most(name: str, value: float, goal: float) -> tuple[str, str, str]:
    return name, f"≤ {goal}", _marked(f"{value:.2f}", value <= goal)


def _marked(cell: str, met: bool) -> str:
    return cell if met else f"**{cell} missed**"


def _entries(result: Results) -> str:
    rows = []
    for name, entry in ENTRIES.items():
        quality, first = result.quality(name), result.first_token_ms("long", name)
        rows.append(
            [
                entry.label,
                f"{median(result.rates('short', name)):.0f}",
                f"{result.lead('short', DECODE, 'onnx', [name]):.2f}",
                f"{median(first):.0f}" if first else "",
                f"{result.lead('long', FIRST, 'onnx', [name]):.2f}" if first else "",
                f"{result.peak_memory_mb('long' if first else 'short', name):.0f}",
                f"{quality['size_mb']:.1f}",
                f"{quality['kl_mean']:.4f}",
            ]
        )
    bandwidth = median(result.heats["short"]["bandwidth_gb_per_s"])
    limit = f"{median(result.limits('onnx')):.0f}"
    rows.append([f"The first row's limit at {bandwidth:.0f} GB/s", limit, *[""] * 6])
    header = ["Entry", "Tokens/s", "First row's lead", "First token (ms)", "First row's lead"]
    return _markdown([*header, "Peak MB", "Size (MB)", "KL"], rows)


def _rows(result: Results) -> Iterator[dict[str, object]]:
    for name, heat in HEATS.items():
        for entry in heat.entries:
            rates, quality = result.rates(name, entry.name), result.quality(entry.name)
            rate, first = Estimate.of(rates), Estimate.of(result.first_token_ms(name, entry.name))
            yield {
                "model": result.model,
                "entry": entry.name,
                "batch": heat.batch,
                "sequence": heat.sequence,
                "rounds": len(rates),
                "decode_tokens_per_s": rate.middle,
                "decode_low_tokens_per_s": rate.low,
                "decode_high_tokens_per_s": rate.high,
                "first_token_ms": first.middle,
                "first_token_low_ms": first.low,
                "first_token_high_ms": first.high,
                "first_call_s": result.heats[name]["first_call_s"][entry.name],
                "peak_memory_mb": result.peak_memory_mb(name, entry.name),
                **{key: quality[key] for key in ("size_mb", "kl_mean", "top1_agreement")},
            }


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|---|" + "--:|" * (len(header) - 1)
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], rule, *lines[1:]])
