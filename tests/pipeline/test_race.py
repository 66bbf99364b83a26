"""Who takes how many turns, with timings that the test makes up."""

import random
from collections import Counter

import pytest

from assay.measure.trial import Trial
from assay.pipeline import Slot
from assay.pipeline.stages.race import LEAST_ROUNDS, MOST_ROUNDS, Race
from assay.report.decision import decide
from assay.report.grid import subjects

from sweeps import DEFAULTS, timing_of, write_sweep

CLOSE = {"kl": 0.05}


@pytest.fixture
def race(tmp_path, monkeypatch):
    """`pace` gives each turn's speed over the usual, and whether it was disturbed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trial, "obstacle", lambda _: None)

    def run(variants, pace=lambda: (1, False), **keys):
        config, order = write_sweep(variants, **keys), []
        named = {one.variant: one for one in subjects(config)}

        def turn(trial, verifies):
            order.append(name := trial.variant.name)
            by, is_disturbed = pace()
            own = DEFAULTS | variants[name] | {"disturbed": is_disturbed}
            return timing_of(named[name], (1, 8), own, by)

        monkeypatch.setattr("assay.measure.timing.time_point", turn)
        job = Race(config, {"device": "cpu"})
        job.run(job.output, Slot())
        return decide(config, {}), order

    return run


def test_all_take_a_turn_and_only_the_undecided_go_on(race):
    variants = {
        "slow": CLOSE | {"rate": 10.0},
        "lossy": {"rate": 200.0},
        "first": CLOSE | {"rate": 100.0},
        "second": CLOSE,
        "broken": {"kl": 5.0},
    }
    decision, order = race(variants)
    assert order == ["slow", "lossy", "first", "second", "second", "first", "first", "second"]
    assert (decision.winner.name, decision.tied) == ("first", [])


def test_a_narrow_lead_gets_more_rounds_and_runs_bounds_them(race):
    variants = {"a": CLOSE | {"rate": 55.0}, "b": CLOSE}
    decision, order = race(variants)
    assert LEAST_ROUNDS < Counter(order)["b"] < MOST_ROUNDS
    assert (decision.winner.name, decision.tied) == ("a", [])
    decision, order = race(variants, runs=2)
    assert (len(order), len(decision.tied)) == (4, 1)


def test_one_unlucky_turn_does_not_rule_a_variant_out(race):
    paces = iter([(0.85, False)])
    goal = {"best": "size_mb", "require": {"first_token_ms": 21}}
    decision, _ = race({"small": {"size": 9.0}}, lambda: next(paces, (1, False)), goal=goal)
    assert decision.winner.name == "small"


@pytest.mark.parametrize(("deviation", "load"), [(0.1, 0), (0.15, 0.5)])
def test_identical_variants_seldom_have_a_winner(race, deviation, load):
    seeded = random.Random(0)

    def pace():
        is_disturbed = seeded.random() < load
        slowed = seeded.uniform(0.2, 0.6) if is_disturbed else 1
        return slowed * seeded.lognormvariate(0, deviation), is_disturbed

    decisions = [race(dict.fromkeys("abc", CLOSE), pace)[0] for _ in range(40)]
    assert sum(not decision.tied for decision in decisions) <= 1
