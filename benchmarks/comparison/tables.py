"""The comparison as Markdown, and every entry's figures at every point as CSV."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from assay.artifact import write_csv
from comparison.entries import DECODE, ENTRIES, FIRST, HEADLINE_HEATS, HEATS, PEERS
from comparison.markdown import Cell, by_model, table
from comparison.results import Estimate, Results

OURS, STOCK = "kernels", "onnx"
_LIBRARIES = {"ort_genai": "ONNX Runtime GenAI", "llama": "llama.cpp", "ov_genai": "OpenVINO GenAI"}
_LEADS = {
    "Decoding after 128 tokens": ("short", DECODE),
    "First token of 512": ("long", FIRST),
    "Decoding after 2,048 tokens": ("context", DECODE),
    "First token of 2,048": ("context", FIRST),
    "Decoding at batch 4": ("batch4", DECODE),
    "Decoding at batch 16": ("batch16", DECODE),
    "Decoding with both held to AVX2": ("avx2", DECODE),
}


def write_headline(models: Sequence[str], markdown: Path) -> None:
    results = [Results(model, HEADLINE_HEATS) for model in models]
    markdown.write_text("\n\n".join(_parts(results)) + "\n", encoding="utf-8")


def write_tables(models: Sequence[str], markdown: Path, spreadsheet: Path) -> None:
    results = [Results(model) for model in models]
    parts = _parts(results)
    parts += ["## Beside the stock graph", by_model({r.model: _costs(r) for r in results})]
    markdown.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    rows = [row for result in results for row in _rows(result)]
    write_csv(rows, list(rows[0]), spreadsheet)


def _parts(results: Sequence[Results]) -> list[str]:
    first = results[0].heats["short"]
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    parts = [f"{first['hardware']}; {first['threads']} threads. {versions}."]
    parts += [
        "## Our speed over the fastest peer's",
        by_model({r.model: _leads(r) for r in results}),
    ]
    parts += ["## Over each library's fastest", by_model({r.model: _each(r) for r in results})]
    for result in results:
        parts += [f"## {result.model}", _entries(result)]
    return parts


def _leads(result: Results) -> Iterator[Cell]:
    for name, (heat, clock) in _LEADS.items():
        if heat in result.heats:
            lead, peer = result.lead(heat, clock, OURS, HEATS[heat].rivals)
            yield name, f"{lead:.2f}, {peer}"
    yield "Decoding as a share of only reading the weights", f"{result.share_of_reading(OURS):.0%}"
    for builder in ("genai-int4", "genai-block128"):
        lead, _ = result.lead("short", DECODE, "kernels-in-genai", [builder])
        yield f"Decoding in GenAI's own loop, over {builder}", f"{lead:.2f}"


def _each(result: Results) -> Iterator[Cell]:
    for engine, library in _LIBRARIES.items():
        peers = [name for name in PEERS if ENTRIES[name].engine == engine]
        for name, point in list(_LEADS.items())[:2]:
            yield f"{library}: {name.lower()}", f"{result.lead(*point, OURS, peers)[0]:.2f}"


def _costs(result: Results) -> Iterator[Cell]:
    for name, pair in (
        ("KL in int4: ours, the stock graph's", (OURS, STOCK)),
        ("KL in int8: ours, OpenVINO's", ("kernels-int8", "int8-openvino")),
    ):
        yield name, ", ".join(f"{result.quality(entry)['kl_mean']:.4f}" for entry in pair)
    loads = (median(result.samples("short", n, lambda turn: turn["load_s"])) for n in (OURS, STOCK))
    yield "Loading in ms: ours, the stock graph's", ", ".join(f"{1000 * s:.0f}" for s in loads)
    memory = max(result.other_memory_mb(heat, OURS) for heat in HEATS)
    yield "Our peak MB beyond the weights and the cache, at any point", f"{memory:.0f}"
    for name, clock in (("Decoding", DECODE), ("First token", FIRST)):
        lead, _ = result.lead("busy", clock, OURS, [STOCK])
        yield f"{name} on busy cores, our speed over the stock graph's", f"{lead:.2f}"


def _entries(result: Results) -> str:
    rows = []
    for name, entry in ENTRIES.items():
        quality, first = result.quality(name), result.first_token_ms("long", name)
        rows.append(
            [
                f"{entry.label} ({name})",
                f"{median(result.rates('short', name)):.1f}",
                f"{median(first):.0f}" if first else "",
                f"{result.peak_memory_mb('short', name):.0f}",
                f"{quality['size_mb']:.1f}",
                f"{quality['kl_mean']:.4f}",
            ]
        )
    header = ["Entry", "Tokens/s", "First token of 512 (ms)", "Peak MB", "Size (MB)", "KL"]
    return f"{table(header, rows)}\n\nMemory was read at {median(result.bandwidths):.0f} GB/s."


def _rows(result: Results) -> Iterator[dict[str, object]]:
    for name, heat in HEATS.items():
        for entry in heat.entries:
            rates, quality = result.rates(name, entry.name), result.quality(entry.name)
            rate, first = Estimate.of(rates), Estimate.of(result.first_token_ms(name, entry.name))
            decodes = DECODE in heat.clocks
            yield {
                "model": result.model,
                "entry": entry.name,
                "heat": name,
                "batch": heat.batch,
                "sequence": heat.sequence,
                "rounds": len(rates),
                "decode_tokens_per_s": rate.middle if decodes else None,
                "decode_low_tokens_per_s": rate.low if decodes else None,
                "decode_high_tokens_per_s": rate.high if decodes else None,
                "first_token_ms": first.middle,
                "first_token_low_ms": first.low,
                "first_token_high_ms": first.high,
                "peak_memory_mb": result.peak_memory_mb(name, entry.name),
                **{key: quality[key] for key in ("size_mb", "kl_mean", "top1_agreement")},
            }
