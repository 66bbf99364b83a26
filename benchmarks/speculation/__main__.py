"""Time greedy decoding with and without `speculate`, in turns, on the prompts of prompts.yaml."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean, median

import yaml

import assay

_OPTIONS = assay.Options(max_new_tokens=128)


def gains(
    plain: assay.Model, speculating: assay.Model, prompt: str, rounds: int
) -> tuple[float, float, bool]:
    """In decoding and in the whole answer, and whether the tokens were the same."""
    decoding, whole, is_same = [], [], True
    for number in range(rounds):
        answers, seconds = {}, {}
        for model in (plain, speculating)[:: -1 if number % 2 else 1]:
            time.sleep(0.1)  # until the other's threads have stopped spinning
            start = time.perf_counter()
            answers[model] = model.generate(prompt, _OPTIONS)
            seconds[model] = time.perf_counter() - start
        decoding.append(
            answers[speculating].decode_tokens_per_s / answers[plain].decode_tokens_per_s
        )
        whole.append(seconds[plain] / seconds[speculating])
        is_same &= answers[speculating].tokens == answers[plain].tokens
    return median(decoding), median(whole), is_same


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/speculate", description=__doc__)
    parser.add_argument("folder", help="a chat model's variant")
    parser.add_argument("--prompts", choices=("held_out", "tuning"), default="held_out")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    models = assay.load(asked.folder), assay.load(asked.folder, speculate=True)
    for model in models:
        model.generate("Hello.", assay.Options(max_new_tokens=4))
    kinds = yaml.safe_load(Path(__file__).with_name("prompts.yaml").read_bytes())[asked.prompts]
    for kind, prompts in kinds.items():
        decoding, whole, same = zip(
            *(gains(*models, one, asked.rounds) for one in prompts), strict=True
        )
        each = ", ".join(f"{one:.2f}" for one in decoding)
        print(
            f"{kind}: decoding {geometric_mean(decoding):.2f} ({each});",
            f"whole answer {geometric_mean(whole):.2f};",
            f"same tokens in {sum(same)} of {len(same)}",
        )


if __name__ == "__main__":
    main()
