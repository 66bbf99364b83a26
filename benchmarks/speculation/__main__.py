"""Time greedy decoding with and without `speculate`, in turns, on the prompts of prompts.yaml."""

import argparse
from pathlib import Path
from statistics import geometric_mean, median

import yaml

import assay

_OPTIONS = assay.Options(max_new_tokens=128)


def gain(
    plain: assay.Model, speculating: assay.Model, prompt: str, rounds: int
) -> tuple[float, bool]:
    """The ratio of the rates, and whether the tokens were the same."""
    ratios, is_same = [], True
    for number in range(rounds):
        order = (plain, speculating)[:: -1 if number % 2 else 1]
        answers = {model: model.generate(prompt, _OPTIONS) for model in order}
        ratios.append(answers[speculating].decode_tokens_per_s / answers[plain].decode_tokens_per_s)
        is_same &= answers[speculating].tokens == answers[plain].tokens
    return median(ratios), is_same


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
        gains, same = zip(*(gain(*models, one, asked.rounds) for one in prompts), strict=True)
        each = ", ".join(f"{one:.2f}" for one in gains)
        print(
            f"{kind}: {geometric_mean(gains):.2f} ({each});",
            f"same tokens in {sum(same)} of {len(same)}",
        )


if __name__ == "__main__":
    main()
