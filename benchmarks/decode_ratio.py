"""How many times as fast the first variant decodes as each other one, at batch 1.

The report times its points minutes apart, and a shared machine drifts by more than some ratios
differ from their targets. Here the variants take turns, and each ratio is taken within a round.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from assay.config import Point
from assay.errors import AssayError
from assay.measure.machine import hardware
from assay.measure.worker import measure_in_fresh_process
from assay.workflow.cores import usable_cores


def decode_rate(folder: Path, sequence: int) -> float:
    point = Point(device="cpu", batch=1, sequence=sequence, new_tokens=32, warmup=1, runs=2)
    return measure_in_fresh_process(folder, point, usable_cores())["figures"]["decode_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", type=Path, help="variant folders")
    parser.add_argument("--sequence", type=int, default=32, help="prompt tokens")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if min(arguments.sequence, arguments.rounds) < 1:
        parser.error("--sequence and --rounds must be 1 or more")

    folders = arguments.variants
    rates = np.array(
        [[decode_rate(f, arguments.sequence) for f in folders] for _ in range(arguments.rounds)]
    )
    print(f"{hardware()}; {usable_cores()} threads; {arguments.sequence} prompt tokens")
    for folder, own in zip(folders, rates.T, strict=True):
        low, middle, high = np.percentile(rates[:, 0] / own, [25, 50, 75])
        print(
            f"{folder.name:16} {np.median(own):6.1f} tokens/s   "
            f"ratio {middle:.2f} (quartiles {low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    try:
        main()
    except AssayError as error:
        sys.exit(str(error))
