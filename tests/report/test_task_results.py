import re

import numpy as np
import pytest
from scipy import optimize, stats

from assay.measure.task_records import ScoredRow, TaskScores
from assay.report.tasks import compare, paired_interval


def scores(marks, **keys):
    rows = [ScoredRow(row=n, answer=str(mark), score=mark) for n, mark in enumerate(marks)]
    return TaskScores(metric="accuracy", score=np.mean(marks), rows=rows, **keys)


def result(rows, lost=0, gained=0, wrong=0):
    both = [0] * wrong + [1] * (rows - lost - gained - wrong)
    return compare(
        scores([1] * lost + [0] * gained + both), scores([0] * lost + [1] * gained + both)
    )


def needed(doubt):
    return int(re.search(r"([\d,]+) rows would do", doubt)[1].replace(",", ""))


@pytest.mark.parametrize(("rows", "lost", "gained"), [(40, 19, 1), (200, 3, 5), (50, 4, 0)])
def test_the_ends_are_where_a_score_test_begins_to_reject(rows, lost, gained):
    """With the likeliest rates under each end found by search, not by the closed form."""
    found, counts = result(rows, lost, gained), np.array([lost, gained, rows - lost - gained])
    assert (found.drop, found.changed) == (pytest.approx((lost - gained) / rows), lost + gained)
    for end in (found.low, found.high):

        def rates(gain, end=end):
            return np.array([gain + end, gain, 1 - 2 * gain - end])

        best = optimize.minimize_scalar(
            lambda gain: -counts @ np.log(rates(gain)),
            bounds=(max(0, -end), (1 - end) / 2),
            options={"xatol": 1e-12},
        )
        pearson = stats.chisquare(counts, rows * rates(best.x)).statistic
        assert pearson == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-3)


@pytest.mark.parametrize(("rows", "loss", "gain"), [(40, 0.02, 0), (200, 0.01, 0), (60, 0.1, 0.05)])
def test_it_covers_the_true_drop_when_few_rows_differ(rows, loss, gain):
    covered = 0
    for lost, gained in np.ndindex(18, 12 if gain else 1):
        low, high = paired_interval((lost - gained) / rows, (lost + gained) / rows, rows)
        counts, rates = [lost, gained, rows - lost - gained], [loss, gain, 1 - loss - gain]
        covered += stats.multinomial.pmf(counts, rows, rates) * (low <= loss - gain <= high)
    assert covered > 0.94


def test_equal_answers_still_leave_an_interval():
    found = result(200)
    assert (found.drop, found.low, found.changed) == (0, -found.high, 0)
    assert found.high == pytest.approx(stats.binomtest(0, 200).proportion_ci(method="wilson").high)
    assert (result(3, lost=3).high, result(3, gained=3).low) == (1, -1)


def test_the_number_of_rows_that_would_do():
    rows = needed(result(200).doubt("drop", 0.01))
    assert result(rows).doubt("drop", 0.01) == ""
    assert f"{rows - 1} rows are too few" in result(rows - 1).doubt("drop", 0.01)
    for kind, bound in (("drop", 0.03), ("drop", 0.005), ("score", 0.83), ("score", 0.9)):
        times = -(-needed(result(100, 4, 2, 10).doubt(kind, bound)) // 100)
        enough, fewer = (result(100 * n, 4 * n, 2 * n, 10 * n) for n in (times, times - 1))
        assert (enough.doubt(kind, bound), bool(fewer.doubt(kind, bound))) == ("", True)


def test_what_is_decided_and_what_never_is():
    broken = result(40, lost=19)
    assert broken.doubt("drop", 0.01) == broken.doubt("score", 0.9) == ""
    assert broken.doubt("changed", 19) == ""
    assert "No number of rows" in result(200).doubt("drop", 0)


def test_a_jackknife_of_a_mean_is_students_paired_interval():
    old, new = np.random.default_rng(0).random((2, 30))
    pair = (scores(x, left_out=list((x.sum() - x) / 29), has_answers=False) for x in (old, new))
    found = compare(*pair)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(old, new).confidence_interval())
    assert needed(found.doubt("drop", found.drop + (found.high - found.drop) / 2.001)) == 121
    same = scores(old, left_out=[0.5] * 30)
    assert compare(same, same).high == result(30).high


def test_a_drop_of_exactly_the_bound_is_within_it():
    assert {result(200, lost=2, wrong=wrong).drop for wrong in range(0, 100, 3)} == {0.01}
