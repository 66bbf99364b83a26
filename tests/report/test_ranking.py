import pytest

from assay.report import number, percent, series
from assay.report.decision import decide
from assay.report.ranking import advise, contests, frontier
from assay.report.rows import report_rows

from sweeps import TORCH

ANY = {"require": {}}


def contests_of(config, failures=None):
    return contests(config, report_rows(config, failures or {}), failures or {})


def only(config, failures=None):
    (contest,) = contests_of(config, failures)
    return contest


def names(win):
    return [contender.name for contender in (win.winner, *win.tied)]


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


def notes(config):
    return [note for c in contests_of(config) for note in advise(c, decide(config, {})).notes]


def test_other_leaders_at_other_points_and_on_the_first_token(sweep):
    wide = {"rate": lambda _, batch, sequence: 40.0 * batch, "first": 10.0}
    assert notes(sweep({"narrow": {}, "wide": wide}, batch=(4, 1), goal=ANY)) == [
        "Decoding is fastest with wide at batch 4, sequence 8.",
        "The first token is fastest with wide at every point.",
    ]


def test_one_that_leads_everywhere_is_named_whoever_it_ties_with(sweep):
    def level_at(own):
        return {"rate": 9.0, "first": lambda _, batch, sequence: 9.9 if sequence == own else 30.0}

    rivals = {f"at-{sequence}": level_at(sequence) for sequence in (8, 16, 32)}
    variants = {"winner": {}, "early": {"rate": 9.0, "first": 10.0}} | rivals
    assert notes(sweep(variants, sequence=(8, 16, 32, 64), goal=ANY)) == [
        "The first token is fastest with early at every point."
    ]


@pytest.mark.parametrize("winner", [{"first": 11.5}, {"disturbed": True}])
def test_drift_or_a_disturbance_is_no_upset(sweep, winner):
    assert notes(sweep({"a": winner, "b": {"rate": 9.0, "first": 10.0}}, goal=ANY)) == []


def test_the_charts_start_where_the_contenders_all_ran(sweep):
    gappy = {"rate": lambda _, batch, sequence: None if sequence == 8 else 90.0}
    assert only(sweep({"whole": {}, "gappy": gappy}, sequence=(8, 16, 32))).point == (1, 16)


def test_nothing_is_ranked_across_hardware(sweep):
    there = {"rate": 500.0, "hardware": "CPU B", "checked_on": "CPU A"}
    config = sweep({"torch": TORCH, "there": there})
    assert [(c.hardware, len(c.contenders)) for c in contests_of(config)] == [
        ("CPU A", 1),
        ("CPU B", 1),
    ]
    assert notes(config) == ["Quality was checked on other hardware for: there."]


def test_rounding_hides_no_loss():
    assert [percent(f) for f in (0, 1e-5, 0.99999, 1)] == ["0%", "0.1%", "99.9%", "100%"]
    assert [number(n) for n in (0, 0.5, 99.96, 1234.5)] == ["0", "0.500", "100", "1,234"]
    assert series("abcde") == "a, b, c and 2 more"
