import json
import shlex
from pathlib import Path

import pytest

from assay import layout
from assay.report.decision import decide, write_best
from assay.report.grid import subjects
from assay.report.terminal import short_version

from sweeps import TORCH

CLOSE = {"kl": 0.05}
FIELD = {
    "torch": TORCH | {"rate": 20.0, "size": 400.0, "memory": 800.0, "first": 40.0},
    "rough": {"rate": 120.0, "kl": 0.3, "first": 30.0},
    "quick": {"rate": 100.0, "kl": 0.08, "first": 30.0},
    "early": {"rate": 60.0, "size": 140.0, "kl": 0.004, "precision": "int8", "first": 10.0},
}


def names(standings):
    return [one.name for one in standings]


def best_of(config):
    write_best(decide(config, {}), Path("best.json"))
    return json.loads(Path("best.json").read_text())


def test_without_a_goal_the_fastest_decoding_within_a_kl_of_a_tenth_wins(sweep):
    decision = decide(sweep(FIELD), {})
    assert names(decision.standings) == ["quick", "early", "torch", "rough"]
    assert (decision.headline, decision.tied) == ("The winner is quick.", [])
    assert decision.lead.low < decision.lead.ratio == pytest.approx(100 / 60)
    assert decision.comparison.startswith("Against torch: 5.00\u00d7 the decode rate, 0.75\u00d7")


@pytest.mark.parametrize(
    ("goal", "winner"),
    [
        ({"best": "first_token_ms"}, "early"),
        ({"best": "First_Token_MS", "require": {"Folder_MB": 120, "kl_mean": 0.1}}, "quick"),
        ({"require": {}}, "rough"),
        ({"best": "kl_mean", "require": {"decode_tokens_per_s": 50}}, "early"),
        ({"best": "size_mb", "require": {"first_token_ms": 20}}, "early"),
        ({"best": "answer_ms", "require": {"top1_agreement": 0.9}}, "torch"),
        ({"best": "peak_memory_mb"}, "early"),  # as low as quick's, and it loses less
    ],
)
def test_a_requirement_bounds_the_bad_side_of_its_column(sweep, goal, winner):
    assert decide(sweep(FIELD, goal=goal), {}).winner.name == winner


def test_the_winner_with_its_folder_and_margins(sweep):
    best = best_of(sweep(FIELD, goal={"require": {"kl_mean": 0.1, "first_token_ms": 100}}))
    assert [best[key] for key in ("model", "variant", "folder")] == [
        "m",
        "quick",
        "results/m/variants/quick",
    ]
    assert shlex.split(best["command"])[:3] == ["assay", "generate", best["folder"]]
    margins = {name: one["margin"] for name, one in best["requirements"].items()}
    assert margins == pytest.approx({"kl_mean": 0.02, "first_token_ms": 70})
    assert (best["lead"]["over"]["variant"], best["tied"], best["nearest"]) == ("early", [], None)


def test_without_a_winner_the_nearest_and_what_it_lacks(sweep):
    config = sweep(FIELD, goal={"require": {"size_mb": 120, "first_token_ms": 20, "kl_mean": 0.1}})
    best = best_of(config)
    assert (best["variant"], best["folder"], best["nearest"]["variant"]) == (None, None, "early")
    assert list(map(str, decide(config, {}).nearest.lacks)) == [
        "size_mb at most 120: 140, misses by 20.0"
    ]


def test_a_column_that_was_not_measured_meets_nothing(sweep):
    best = best_of(sweep(FIELD, goal={"require": {"gpu_memory_mb": 100}}))
    assert best["variant"] is None
    assert best["nearest"]["requirements"]["gpu_memory_mb"]["met"] is False
    assert "No variant has a figure" in best_of(sweep(FIELD, goal={"best": "read_ms"}))["summary"]


def test_a_variant_over_its_own_limit_or_unchecked_wins_nothing(sweep):
    strict = CLOSE | {"rate": 99.0, "limits": {"kl_mean": 0.01}}
    config = sweep({"strict": strict, "unchecked": CLOSE | {"rate": 99.0}, "plain": CLOSE})
    decision = decide(config, {subjects(config)[1].parity: "it broke"})
    assert (decision.winner.name, decision.notes) == (
        "plain",
        ["Failed, and so took no part: unchecked."],
    )


def test_a_variant_whose_timing_failed_wins_no_untimed_goal(sweep):
    config = sweep({"small": CLOSE | {"size": 50.0}, "plain": CLOSE}, goal={"best": "size_mb"})
    decision = decide(config, {subjects(config)[0].benchmark(1, 8): "it broke"})
    assert (decision.winner.name, decision.notes) == (
        "plain",
        ["Failed, and so took no part: small."],
    )


@pytest.mark.parametrize(("size", "tied"), [(100.0, ["rtn"]), (100.5, ["rtn"]), (102.0, [])])
def test_a_few_bytes_decide_nothing(sweep, size, tied):
    field = {"rtn": {"kl": 0.09}, "gptq-by-a-long-name": CLOSE | {"size": size}}
    decision = decide(sweep(field, goal={"best": "folder_mb"}), {})
    assert (names(decision.tied), decision.winner.name == "rtn") == (tied, not tied)


def test_a_setting_that_the_command_lacks_is_named(sweep):
    settings = {"cache_precision": "fp32", "threads": 1}
    (note,) = decide(sweep({"v": CLOSE | {"runtime": "openvino", "settings": settings}}), {}).notes
    assert note.startswith("It was measured with cache_precision=fp32. ")


def test_a_tie_goes_to_the_one_that_loses_least(sweep):
    config = sweep({"rtn": {"rate": 51.0, "kl": 0.09}, "gptq": CLOSE})
    assert decide(config, {}).headline == "A tie between gptq and rtn. Take gptq."


def test_noise_makes_a_tie_but_does_not_put_a_slower_variant_forward(sweep):
    wild = {"rate": 70.0, "kl": 0.01, "paces": (0.5, 1.6, 0.6, 1.5, 1)}
    decision = decide(sweep({"quick": CLOSE | {"rate": 100.0}, "wild": wild}), {})
    assert (decision.winner.name, names(decision.tied)) == ("quick", ["wild"])


def test_only_timings_of_the_same_round_are_compared(sweep):
    """The machine slowed down after the slower variant had left the race."""
    quick = CLOSE | {"rate": 100.0, "paces": (1, 0.2, 0.2)}
    decision = decide(sweep({"slow": CLOSE | {"paces": (1,)}, "quick": quick}), {})
    assert (decision.winner.name, decision.lead.ratio) == ("quick", pytest.approx(2))


def test_a_timed_requirement_within_the_drift_is_in_doubt(sweep):
    goal = {"require": {"first_token_ms": 21}}
    assert decide(sweep({"a": {}, "b": {"first": 22.0}}, goal=goal), {}).notes == [
        "first_token_ms: A machine's speed drifts by more than this margin.",
        "Ruled out by a margin that is in doubt: b.",
    ]


def test_the_command_has_the_threads_that_won(sweep):
    swept = {"settings": {"threads": [1, 2]}, "rate": lambda s, *_: 60.0 / s.settings.threads}
    winner = decide(sweep({"v": CLOSE | swept}), {}).winner
    assert (winner.name, "--threads 1" in winner.command) == ("v (threads-1)", True)


def test_the_short_version(sweep):
    config = sweep({"a": CLOSE | {"rate": 100.0}, "b": {"spread": 0.5}, "c": {"rate": None}})
    lines = short_version(config, decide(config, {}), {}).splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "Goal: the best decode_tokens_per_s at batch 1, sequence 8 and 32 new tokens, with "
        "kl_mean at most 0.1.",
        "variant decode_tokens_per_s kl_mean first_token_ms folder_mb",
        "a 100 0.0500 20.0 100",
        "b 50.0 0.200 20.0 100 misses kl_mean; noisy timing",
        "c 0.200 100 skipped",
        "The winner is a. No other variant that was checked meets the requirements.",
        "kl_mean at most 0.1: 0.0500, 0.0500 to spare",
        "3 rows: 2 ok, 1 skipped.",
    ]


def test_without_a_race_there_is_a_reason_and_no_control_characters(sweep):
    config = sweep({"a": CLOSE})
    failures = {Path(layout.RACE.format(device="cpu")): "it\nbroke\x1b[2J\x9b\u202e"}
    assert (
        "No winner is named. The race on cpu did not run: it broke[2J"
        in short_version(config, decide(config, failures), failures).splitlines()
    )
