import pytest

from assay.report import number, percent, series
from assay.report.grid import subjects
from assay.report.ranking import advise, contests, frontier
from assay.report.rows import report_rows
from assay.report.terminal import short_version

from sweeps import TORCH


def contests_of(config, failures=None):
    return contests(config, report_rows(config, failures or {}), failures or {})


def only(config, failures=None):
    (contest,) = contests_of(config, failures)
    return contest


def names(win):
    return [contender.name for contender in (win.winner, *win.tied)]


def test_the_winners_and_what_each_gives_up(sweep):
    config = sweep(
        {
            "torch": TORCH | {"rate": 20.0, "size": 400.0, "memory": 800.0},
            "quick": {"rate": 100.0, "size": 100.0, "kl": 0.2},
            "small": {"rate": 80.0, "size": 80.0, "kl": 0.4, "top1": 0.7},
            "close": {"rate": 60.0, "size": 140.0, "kl": 0.004, "precision": "int8"},
        }
    )
    fastest, smallest, faithful = advise(only(config)).picks
    assert (fastest.winner.name, smallest.winner.name, faithful.winner.name) == (
        "quick",
        "small",
        "close",
    )
    assert fastest.comparisons == {
        "small": "25% faster, 25% larger, 50% lower KL, a tie in memory",
        "torch": "5.0\u00d7 the speed, 75% smaller, 50% less memory",
    }
    assert smallest.comparisons["quick"].startswith("20% slower, 20% smaller, 2.0\u00d7 the KL")
    assert smallest.loss.endswith("at 30.0% of positions (KL 0.400, limit 0.6).")
    assert faithful.loss.endswith("(KL 0.00400, limit 0.02).")


def test_a_variant_over_its_own_limit_wins_nothing(sweep):
    strict = {"rate": 99.0, "size": 10.0, "limits": {"kl_mean": 0.1}}
    found = advise(only(sweep({"strict": strict, "plain": {}})))
    assert [(pick.title, pick.winner.name) for pick in found.picks] == [
        ("Fastest and smallest", "plain")
    ]
    assert found.notes == ["Faster, but without a passed quality check: strict."]


def test_a_failed_check_wins_nothing(sweep):
    config = sweep({"unchecked": {"rate": 99.0}, "plain": {}})
    failures = {subjects(config)[0].parity: "it broke"}
    assert names(only(config, failures).fastest) == ["plain"]


@pytest.mark.parametrize(
    ("rate", "spread", "expected"),
    [(96.0, 0.0, ["a", "b"]), (94.0, 0.0, ["a"]), (85.0, 0.2, ["a", "b"]), (80.0, 0.2, ["a"])],
)
def test_speeds_tie_within_five_percent_or_their_spread(sweep, rate, spread, expected):
    config = sweep({"b": {"rate": rate, "spread": spread}, "a": {"rate": 100.0, "spread": spread}})
    assert names(only(config).fastest) == expected


def test_the_ties_are_those_of_the_winner(sweep):
    noisy = {"rate": 100.0, "spread": 0.5, "size": 100.0, "kl": 0.4}
    steady, slow = {"rate": 97.0, "size": 104.0}, {"rate": 77.0, "size": 108.0}
    contest = only(sweep({"noisy": noisy, "steady": steady, "slow": slow}))
    assert names(contest.fastest) == ["steady", "noisy"]
    assert names(contest.smallest) == ["steady", "noisy", "slow"]


def test_a_tie_goes_to_the_one_that_loses_least(sweep):
    config = sweep({"rtn": {"rate": 51.0, "size": 99.0, "kl": 0.4}, "gptq": {}})
    (pick,) = advise(only(config)).picks
    assert pick.winner.name == "gptq"
    assert pick.ties == [f"A tie in {m} with rtn; this one loses less." for m in ("speed", "size")]


def test_a_wide_spread_does_not_make_a_slower_variant_the_fastest(sweep):
    config = sweep({"quick": {"rate": 100.0}, "noisy": {"rate": 70.0, "spread": 1.0, "kl": 0.1}})
    fastest = advise(only(config)).picks[0]
    assert (fastest.winner.name, fastest.ties) == ("quick", ["A tie in speed with noisy."])


def test_the_frontier_takes_no_noise_for_a_gain(sweep):
    config = sweep(
        {
            "noisily-ahead": {"rate": 102.0, "kl": 0.4},
            "gptq": {"rate": 100.0, "kl": 0.2},
            "twin": {"rate": 99.0, "kl": 0.201},
            "noisily-closer": {"rate": 70.0, "kl": 0.198},
            "int8": {"rate": 60.0, "kl": 0.004},
            "broken": {"rate": 200.0, "kl": 3.0},
            "fp32": {"rate": 30.0, "kl": 1e-10},
            "torch": TORCH | {"rate": 20.0},
        }
    )
    steps = frontier(only(config), (1, 8))
    assert [names(step) for step in steps] == [["gptq", "twin"], ["int8"], ["fp32"]]


def test_other_winners_at_other_points_and_on_the_first_token(sweep):
    wide = {"rate": lambda _, batch, sequence: 40.0 * batch, "first": 10.0}
    config = sweep({"narrow": {}, "wide": wide}, batch=(4, 1))
    found = advise(only(config))
    assert (found.picks[0].winner.name, found.conditions) == (
        "narrow",
        "batch 1, sequence 8, 2 threads",
    )
    assert found.notes == [
        "Decoding is fastest with wide at batch 4, sequence 8.",
        "The first token is fastest with wide at every point.",
    ]


def test_speed_is_judged_where_the_contenders_all_ran(sweep):
    gappy = {"rate": lambda _, batch, sequence: None if sequence == 8 else 90.0}
    contest = only(sweep({"whole": {}, "gappy": gappy}, sequence=(8, 16, 32)))
    assert (contest.point, names(contest.fastest)) == ((1, 16), ["gappy"])


def test_the_smallest_need_not_have_run_at_the_point(sweep):
    early = {"rate": lambda _, batch, sequence: 50.0 if sequence == 8 else None}
    late = {"rate": lambda _, batch, sequence: None if sequence == 8 else 90.0, "size": 10.0}
    config = sweep({"early": early, "late": late}, sequence=(8, 16))
    found = advise(only(config))
    assert found.picks[1].comparisons == {"early": "90% smaller, a tie in KL"}
    assert "Not timed here at batch 1, sequence 8: late." in found.notes
    assert "Smallest: late (10.0 MB, KL 0.200" in short_version(config, {})


def test_a_sweep_is_named_by_its_settings_and_does_not_tie_with_itself_in_size(sweep):
    swept = {"settings": {"threads": [1, 2]}, "rate": lambda s, *_: 30.0 * s.settings.threads}
    config = sweep({"torch": TORCH | swept | {"size": 400.0}, "v": swept})
    contest = only(config)
    assert names(contest.smallest) == ["v (threads-2)"]
    assert list(advise(only(config)).picks[1].comparisons) == ["torch (threads-2)"]


def test_nothing_is_ranked_across_hardware(sweep):
    there = {"rate": 500.0, "hardware": "CPU B", "checked_on": "CPU A"}
    config = sweep({"torch": TORCH, "there": there})
    first, second = map(advise, contests_of(config))
    assert [(a.contest.hardware, a.picks[0].winner.name) for a in (first, second)] == [
        ("CPU A", "torch"),
        ("CPU B", "there"),
    ]
    assert second.picks[0].comparisons == {}
    assert second.notes == ["Quality was checked on other hardware for: there."]
    assert short_version(config, {}).count("Timed on different hardware") == 2


def test_the_short_version(sweep):
    config = sweep({"a": {"rate": 100.0}, "b": {"rate": 99.0, "size": 50.0}, "c": {"rate": None}})
    assert short_version(config, {}).splitlines() == [
        "m on cpu at batch 1, sequence 8, 2 threads:",
        "  Fastest: a (100 tokens/s, 100 MB, KL 0.200, top-1 80.0%)",
        "    A tie in speed with b.",
        "  Smallest: b (99.0 tokens/s, 50.0 MB, KL 0.200, top-1 80.0%)",
        "3 rows: 2 ok, 1 skipped.",
    ]


def test_without_an_answer_the_short_version_has_a_reason_and_no_control_characters(sweep):
    config = sweep({"a": {}})
    failures = {subjects(config)[0].benchmark(1, 8): "it\nbroke\x1b[2J\x9b\u202e"}
    assert short_version(config, failures).splitlines() == [
        "m on cpu:",
        "  No variant was timed, so there is no answer.",
        "  a: it broke[2J",
        "1 row: 1 failed.",
    ]


def test_rounding_hides_no_loss():
    assert [percent(f) for f in (0, 1e-5, 0.99999, 1)] == ["0%", "0.1%", "99.9%", "100%"]
    assert [number(n) for n in (0, 0.5, 99.96, 1234.5)] == ["0", "0.500", "100", "1,234"]
    assert series("abcde") == "a, b, c and 2 more"
