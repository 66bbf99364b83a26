"""The comparison as Markdown, and every entry's figures at every point as CSV."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median, quantiles

from assay import layout
from assay.artifact import write_csv
from comparison.entries import ENTRIES, HEATS
from comparison.markdown import Check, at_least, at_most, goals, marked, table
from comparison.results import DECODE, FIRST, Estimate, Results

_RUNTIMES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO", "openvino-lean": "no static step"}
_GENAI = ("genai-int4", "genai-k-quant")
_NNCF = ("nncf", "nncf-fp32", "nncf-sdpa")
_PYTORCH = ("eager-fp32", "eager-bf16", "compiled-fp32", "compiled-bf16")


def write_tables(models: list[str], markdown: Path, spreadsheet: Path) -> None:
    results = [Results(model) for model in models]
    first = results[0].heats["short"]
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    parts = [f"{first['hardware']}; {first['threads']} threads. {versions}."]
    parts += ["## Against the goals", goals({r.model: _checks(r) for r in results})]
    for result in results:
        parts += [f"## {result.model}", _entries(result)]
    markdown.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    rows = [row for result in results for row in _rows(result)]
    write_csv(rows, list(rows[0]), spreadsheet)


def _checks(result: Results) -> Iterator[Check]:
    yield from _leads(result, "ORT GenAI", "onnx", _GENAI, first_goal=1.2)
    yield from _at_other_points(result, "onnx", _GENAI[:1])
    yield from _over_fastest_artifact(result, "onnx", "genai-block128")
    yield from _leads(result, "OpenVINO GenAI", "openvino", _NNCF, first_goal=1.1)
    yield from _at_other_points(result, "openvino", _NNCF[:2])
    yield from _over_fastest_artifact(result, "openvino", "nncf-leanest")
    yield from _leads(result, "llama.cpp Q4_0", "onnx", ("q4_0",), first_goal=1.2)
    yield from _leads(result, "llama.cpp Q4_0", "openvino", ("q4_0",), first_goal=1.2)
    name = "**ONNX Runtime over the best PyTorch:** decoding"
    yield at_least(name, result.lead("short", DECODE, "onnx", _PYTORCH), 4)
    yield at_least("First token at 512", result.lead("long", FIRST, "onnx", _PYTORCH[:2]), None)
    yield from _costs(result)
    yield from _agreement(result)


def _leads(
    result: Results, peer: str, ours: str, peers: Sequence[str], first_goal: float
) -> Iterator[Check]:
    """A lead counts only at a KL that is no higher than any of the peers'."""
    kl = result.quality(ours)["kl_mean"] / min(result.quality(p)["kl_mean"] for p in peers)
    name = f"**{_RUNTIMES[ours]} over {peer}:** decoding"
    yield at_least(name, result.lead("short", DECODE, ours, peers), 1.2, kl <= 1)
    yield at_least(
        "First token at 512", result.lead("long", FIRST, ours, peers), first_goal, kl <= 1
    )
    yield at_most("Our KL ÷ the peer's lowest", kl, 1)
    yield at_least("Decoding after 512", result.lead("long", DECODE, ours, peers), None)


def _at_other_points(result: Results, ours: str, peers: Sequence[str]) -> Iterator[Check]:
    for heat, point in (("batch4", "batch 4"), ("batch16", "batch 16"), ("context", "2,048")):
        for figure, clock in (("Decoding", DECODE), ("First token", FIRST)):
            yield at_least(f"{figure} at {point}", result.lead(heat, clock, ours, peers), 1)


def _over_fastest_artifact(result: Results, ours: str, peer: str) -> Iterator[Check]:
    for figure, heat, clock in (("Decoding", "short", DECODE), ("First token", "long", FIRST)):
        name = f"{figure} over its fastest, lossier int4"
        yield at_least(name, result.lead(heat, clock, ours, [peer]), None)


def _costs(result: Results) -> Iterator[Check]:
    shares = zip(result.rates("short", "onnx"), result.limits("onnx"), strict=True)
    name = "**ONNX Runtime's decoding ÷ the bandwidth limit**"
    yield at_least(name, Estimate.of([rate / limit for rate, limit in shares]), 0.5)
    for ours in ("onnx", "openvino"):
        python = result.samples("short", ours, lambda t: 100 - 100 * t["native_s"] / t[DECODE])
        yield at_most(f"Python's percent of a step, {_RUNTIMES[ours]}", median(python), 5)
    for ours, peers in (("onnx", _GENAI), ("openvino", _NNCF), ("openvino-lean", _NNCF)):
        least = min(result.peak_memory_mb("long", peer) for peer in peers)
        ratio = result.peak_memory_mb("long", ours) / least
        yield at_most(f"Peak memory ÷ its GenAI's, {_RUNTIMES[ours]}", ratio, 1)
    for figure, unit, digits, goal in (("seconds", "s", 1, 0.5), ("memory_mb", "MB", 0, 0.33)):
        own, theirs = (median(r[who][figure] for r in result.costs) for who in ("ours", "genai"))
        ratio = median(r["ours"][figure] / r["genai"][figure] for r in result.costs)
        detail = f"{own:.{digits}f} and {theirs:.{digits}f}"
        yield at_most(f"Building int4 ÷ GenAI's builder, in {unit}", ratio, goal, detail)


def _agreement(result: Results) -> Iterator[Check]:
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
        yield f"Tokens/s in the report and here, {_RUNTIMES[name]}", "agree", marked(cell, agrees)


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
    return table([*header, "Peak MB", "Size (MB)", "KL"], rows)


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
