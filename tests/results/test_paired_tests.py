"""The statistics of paired runs, against SciPy and by simulation."""

import tracemalloc

import numpy as np
import pytest
import scipy.stats

from nbkit.results import intervals, paired_tests


def scores(kind, random, shape):
    """Runs that are equally good, on rows of which some are easy for all."""
    ease = np.broadcast_to(random.beta(2, 1, shape[-1]), shape)
    if kind == "binary":
        return (random.random(shape) < ease).astype(float)
    return random.binomial(3, ease) / 3 if kind == "thirds" else random.beta(4 * ease + 0.1, 4.1 - 4 * ease)


def scipys_flips(deltas, resamples):
    found = scipy.stats.permutation_test((deltas,), np.mean, permutation_type="samples", n_resamples=resamples, rng=1)
    return found.pvalue


@pytest.mark.parametrize("wins", [0, 1, 2, 9, 40, 700, 499_000])
@pytest.mark.parametrize("losses", [1, 2, 10, 600, 501_000])
def test_mcnemar_is_the_exact_binomial_test(wins, losses):
    exact = scipy.stats.binomtest(wins, wins + losses).pvalue
    assert paired_tests.mcnemar(wins, losses) == pytest.approx(exact, rel=1e-7, abs=1e-300)


def test_scores_of_0_or_1_get_mcnemars_test():
    assert round(paired_tests.p_value(np.array([1.0] * 9 + [-1.0] * 2 + [0.0] * 50)), 4) == 0.0654
    assert paired_tests.p_value(np.zeros(5)) == 1
    assert not paired_tests.differences(np.array([0.1 + 0.2]), np.array([0.3])).any()


@pytest.mark.parametrize("kind", ["thirds", "graded"])
@pytest.mark.parametrize("rows", [11, 80, 700])
def test_the_sign_flip_test_is_scipys(kind, rows):
    deltas = paired_tests.differences(*scores(kind, np.random.default_rng(rows), (2, rows)))
    assert paired_tests.p_value(deltas) == pytest.approx(scipys_flips(deltas, 9999), abs=1e-9 if rows < 16 else 0.025)


@pytest.mark.parametrize("kind", ["binary", "thirds", "graded", "outliers"])
@pytest.mark.parametrize("rows", [60, 1500])
def test_the_interval_is_scipys_paired_bootstrap(kind, rows):
    first, second = scores(kind, np.random.default_rng(rows), (2, rows))
    if kind == "outliers":
        second = np.concatenate([first[:3] + 0.5, first[3:] + second[3:] / 1000])
    options = {"paired": True, "method": "percentile", "rng": 1, "batch": 500}
    theirs = scipy.stats.bootstrap((first, second), lambda a, b, axis: (b - a).mean(axis), **options)
    step = 1 / rows if kind in ("binary", "thirds") else 0
    close = pytest.approx(tuple(theirs.confidence_interval), abs=step + theirs.standard_error / 8)
    assert intervals.bootstrap(second - first) == close


def test_holms_correction():
    """As R's p.adjust has it: the smallest times 4, the next times 3, and never less than the one before."""
    assert paired_tests.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert paired_tests.holm([0.9, 0.6]) == [1, 1]


@pytest.mark.parametrize(
    ("kind", "runs", "rows"), [("binary", 2, 200), ("graded", 2, 30), ("binary", 6, 200), ("graded", 4, 14)]
)
def test_about_5_percent_of_equally_good_runs_at_most_are_called_different(kind, runs, rows):
    random, called = np.random.default_rng(0), 0
    for _ in range(1000):
        first, *others = scores(kind, random, (runs, rows))
        called += min(paired_tests.holm([paired_tests.p_value(each - first) for each in others])) < 0.05
    assert 15 <= called <= 62


@pytest.mark.parametrize(("wins", "losses", "rows"), [(9, 2, 20), (12, 8, 200), (3, 0, 50)])
def test_the_rows_needed_settle_it_about_four_times_in_five(wins, losses, rows):
    needed = paired_tests.rows_needed(np.repeat([1.0, -1.0, 0.0], [wins, losses, rows - wins - losses]), 1)
    draws = np.random.default_rng(0).multinomial(needed, [wins / rows, losses / rows, 0], 2000)
    settled = 2 * scipy.stats.binom.cdf(draws[:, :2].min(axis=1), draws[:, :2].sum(axis=1), 0.5) < 0.05
    assert 0.76 < settled.mean() < 0.92


def test_a_million_rows_take_little_memory_and_agree_with_the_normal_limit():
    deltas = np.random.default_rng(0).beta(1, 3, 10**6) - 0.2497
    tracemalloc.start()
    p_value, interval = paired_tests.p_value(deltas), intervals.bootstrap(deltas)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    limit = scipy.stats.ttest_1samp(deltas, 0)
    assert peak < 150e6
    assert p_value == pytest.approx(limit.pvalue, abs=0.015)
    assert interval == pytest.approx(tuple(limit.confidence_interval()), abs=2e-5)


def test_the_rows_needed_are_enough_for_the_exact_test():
    assert paired_tests.rows_needed(np.ones(4), 1) == 6
    assert scipy.stats.binomtest(0, 6).pvalue < 0.05 < scipy.stats.binomtest(0, 5).pvalue
