"""A run's promise, on made-up stages whose errors are known."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from vitcli.classes.criteria import BestClass, Choice, Closeness, Regression, Sides
from vitcli.engines import Outputs
from vitcli.engines.checked import CheckedRun
from vitcli.engines.checks import Checks
from vitcli.engines.error_size import ErrorSize
from vitcli.engines.monitor import Monitor
from vitcli.images.preprocessing import Loader
from vitcli.images.sources import PAUSE, Source
from vitcli.spec import Stage

STAGES = tuple(
    Stage(cost=cost, errors={"class": error, "another criterion's": error})
    for cost, error in ((0.1, 0.7), (0.25, 0.1))
)
BEST_CLASS = Choice(0.03, {"class": BestClass(lambda row: row.logits)})


class Numbered(Loader):
    def load(self, source):
        return np.array([int(source.path), self.fast_decode])


def made_up(count, spread=6.0, rough=0.5, fine=0.07, classes=10, seed=0):
    """(stage, picture, class). Some pictures have far larger errors than others."""
    chance = np.random.default_rng(seed)
    exact = chance.normal(0, spread, (count, classes))
    touchiness = chance.lognormal(0, 0.5, (count, 1))
    errors = (touchiness * chance.normal(0, size, exact.shape) for size in (rough, fine))
    return np.stack([*(exact + error for error in errors), exact])


def run(values, criterion=BEST_CLASS, pause_every=None, workers=3, batch_size=4, slow=False):
    def run_stage(pixels, stage):
        assert (pixels[:, 1] == (stage < 2)).all(), "only the exact model gets exact pixels"
        time.sleep(slow * np.random.random() / 500)
        return Outputs(values[stage, pixels[:, 0]], values[stage, pixels[:, 0]])

    def sources():
        for index in range(values.shape[1]):
            yield Source(str(index))
            if pause_every and index % pause_every == 0:
                yield PAUSE
                assert len(rows) == index + 1, "a pause gets all answers so far"

    engine = SimpleNamespace(spec=SimpleNamespace(stages=STAGES), run_stage=run_stage)
    engine.workers, engine.batch_size, engine.rows_of = workers, batch_size, lambda _: batch_size
    checks, rows = Checks(criterion, [0, 0, 0]), []
    for source, row in CheckedRun(Numbered(None, fast_decode=True), engine, checks).rows(sources()):
        assert source.path == str(len(rows))
        rows.append(row.logits)
    return np.array(rows), checks


def agreement(answers, values):
    return (answers.argmax(1) == values[-1].argmax(1)).mean()


KINDS = {
    "as tuned": {},
    "close calls": {"spread": 1.5},
    "large errors": {"rough": 2.0, "fine": 0.6},
    "a broken first stage": {"rough": 30.0},
    "both broken": {"rough": 30.0, "fine": 10.0},
}


@pytest.mark.parametrize("kind", KINDS)
def test_agreement_holds_and_is_estimated(kind):
    values = made_up(2000, **KINDS[kind])
    answers, checks = run(values)
    assert agreement(answers, values) >= 0.96 and checks.estimate >= 0.97
    assert abs(agreement(answers, values) - checks.estimate) < 0.02
    assert sum(checks.answered) == 2000 and checks.spot_checks > 10
    if kind == "as tuned":
        assert checks.shares[0] > 0.6 and checks.shares[2] < 0.03
        assert checks.estimate < 0.976, "familiar pictures spend their allowance"


@pytest.mark.parametrize("kind", KINDS)
def test_each_half_holds_when_the_pictures_change(kind):
    easy, hard = made_up(1500, spread=30), made_up(1500, seed=1, **KINDS[kind])
    answers, _ = run(np.concatenate([easy, hard], 1))
    assert agreement(answers[1500:], hard) >= (0.9 if "broken" in kind else 0.95)
    assert agreement(answers, np.concatenate([easy, hard], 1)) >= 0.96


def test_a_change_late_in_a_run_costs_few_answers():
    """Follow-ups report back over a hundred pictures late by then."""
    easy, hard = made_up(4000), made_up(150, seed=1, rough=12.0)
    answers, _ = run(np.concatenate([easy, hard], 1))
    assert agreement(hard[0], hard) < 0.4
    assert agreement(answers[4000:], hard) >= 0.85


def test_one_huge_error_proves_no_change_but_several_do():
    size = ErrorSize(1.0, 100, is_stored=True)
    assert not any(size.add(error, 1, surprise=10) for error in [30, 0, 1, 0, 0])
    assert size.mean < 1.5
    assert [size.add(9, 1, surprise=10) for _ in range(4)] == [False, False, False, True]
    assert size.mean > 6


def test_many_labels_keep_their_sides():
    values = made_up(1500, spread=15, classes=80)
    answers, _ = run(values, Choice(0.03, {"labels": Sides(lambda row: row.logits)}))
    assert ((answers > 0) == (values[2] > 0)).all(1).mean() >= 0.96


@pytest.mark.parametrize("kind", ["as tuned", "close calls", "large errors"])
def test_short_runs_hold_on_average(kind):
    runs = [made_up(12, seed=seed, **KINDS[kind]) for seed in range(100)]
    assert np.mean([agreement(run(values)[0], values) for values in runs]) >= 0.96


def test_records_depend_on_neither_timing_nor_workers_nor_pauses():
    values = made_up(600, spread=2)
    first, checks = run(values)
    for options in ({"slow": True, "workers": 9}, {"pause_every": 7}, {"batch_size": 1}):
        again, same_checks = run(values, **options)
        assert (again == first).all() and same_checks == checks


def test_each_label_keeps_its_side():
    values = made_up(2000, spread=4)
    answers, _ = run(values, Choice(0.03, {"labels": Sides(lambda row: row.logits)}))
    assert ((values[0] > 0) == (values[2] > 0)).all(1).mean() < 0.7
    assert ((answers > 0) == (values[2] > 0)).all(1).mean() >= 0.965


@pytest.mark.parametrize("criterion", [Closeness(0.004), Regression(0.2)])
def test_mean_errors_hold_by_mixing_stages(criterion):
    values = made_up(2000, classes=64)
    answers, checks = run(values, criterion)
    losses = [
        criterion.loss(Outputs(a, a), Outputs(b, b))
        for a, b in zip(answers, values[2], strict=True)
    ]
    assert 0.5 * criterion.allowed < np.mean(losses) <= criterion.allowed
    assert min(checks.shares[:2]) > 0.1


def test_a_lossy_result_that_is_not_finite_goes_on():
    values = made_up(50)
    values[0, 20], values[:2, 30] = np.nan, np.inf
    answers, _ = run(values)
    assert np.isfinite(answers).all() and (answers[30] == values[2, 30]).all()


def test_a_few_small_errors_of_an_unstored_kind_are_not_trusted():
    monitor = Monitor(STAGES, Choice(0.03, {"words": BestClass(lambda row: row.logits)}))
    lossy, exact = (Outputs(np.array([margin, 0]), None) for margin in (2.0, 1.95))
    for _ in range(3):
        monitor.learn(monitor.judge(None, 1), {0: lossy, 1: lossy, 2: exact}, 0.0)
    close_call = Outputs(np.array([0.5, 0]), None)
    assert monitor.judge(None, 1).accepts(1, close_call) is None
