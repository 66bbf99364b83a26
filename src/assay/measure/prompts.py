"""Prompts of an exact length."""

import random
from itertools import chain, cycle, islice
from pathlib import Path

from assay.artifact import read_record
from assay.config import Point

LINES = "lines.json"  # a text's tokens, line by line, and the tokens that start a prompt


def prompts_for(point: Point, vocabulary: int, text: Path | None) -> list[list[int]]:
    """Row `n` starts at line `n` of the text and reads on, round and round. No text: seeded ids."""
    if text is None:
        seeded = random.Random(0)
        return [seeded.choices(range(vocabulary), k=point.sequence) for _ in range(point.batch)]
    record = read_record(text / LINES)
    rows = []
    for row in range(point.batch):
        lines = islice(cycle(record["lines"]), row, None)
        rows.append(
            list(islice(chain(record["start"], chain.from_iterable(lines)), point.sequence))
        )
    return rows
