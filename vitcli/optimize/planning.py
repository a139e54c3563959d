"""Choosing stages from measured trials, and judging the result."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vitcli.engines.engine import Outputs, top_two_margin
from vitcli.optimize.schedules import Schedule
from vitcli.spec import Stage
from vitcli.vectors import Array, unit_length

Z_95 = 1.96
CLASSES_SIMULATED = 8
NEIGHBOURHOOD = 15
TRIED_IN_FULL, CLEAR_CASES_PER_TRY = 160, 4
MAX_STAGES = 3
# Each stage is one more model to load and hold, so it has to earn that.
COST_OF_A_STAGE = 1.03
RERUN_SHARES = np.array([0.01, 0.02, *np.arange(0.03, 0.3, 0.01), 0.35, 0.4, 0.5, 0.6])


@dataclass(frozen=True)
class Trial:
    """One way of running the model, on the search pictures."""

    schedule: Schedule
    outputs: Outputs
    seconds: float
    """For one picture."""


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    cost: float
    loss: float
    """One minus the expected agreement."""


def has_classes(outputs: Outputs) -> bool:
    return bool(outputs.logits.shape[1] > 1)


def agreement_by_picture(outputs: Outputs, exact: Outputs) -> Array:
    """1 or 0 for the same top class; without classes, the cosine of the embeddings."""
    if has_classes(exact):
        same = outputs.logits.argmax(1) == exact.logits.argmax(1)
        return np.asarray(same & np.isfinite(outputs.logits).all(1), float)
    cosines = (unit_length(outputs.embeddings) * unit_length(exact.embeddings)).sum(1)
    return np.asarray(np.nan_to_num(cosines).clip(-1, 1), float)


def interval(agreements: Array, is_share: bool) -> tuple[float, float]:
    """95% confidence in the mean: Wilson's for a share, the normal one otherwise."""
    mean, count = float(agreements.mean()), len(agreements)
    reach = Z_95 * float(agreements.std(ddof=1)) / math.sqrt(count)
    if is_share:
        pull = Z_95**2 / count
        reach = Z_95 * math.sqrt(mean * (1 - mean) / count + pull / (4 * count)) / (1 + pull)
        mean = (mean + pull / 2) / (1 + pull)
    return mean - reach, min(1.0, mean + reach)


def distortion(outputs: Outputs, exact: Outputs) -> float:
    """A smooth stand-in for disagreement, for comparing schedules on few pictures."""
    if not has_classes(exact):
        return 1 - float(agreement_by_picture(outputs, exact).mean())
    best = np.argsort(-exact.logits, 1)[:, :5]
    errors = np.take_along_axis(outputs.logits - exact.logits, best, 1)
    return float(np.abs(errors - errors.mean(1, keepdims=True)).mean())


def telling_pictures(exact: Outputs) -> tuple[Array, Array]:
    """The pictures worth trying schedules on, and the share of all pictures that each stands for.

    Clear cases rarely change class, so a few of them stand for the rest. Closest calls come first.
    """
    count = len(exact.logits)
    if not has_classes(exact):
        chosen = np.arange(min(count, TRIED_IN_FULL))
        return chosen, np.full(len(chosen), 1 / len(chosen))
    order, in_full = np.argsort(top_two_margin(exact.logits)), max(TRIED_IN_FULL, count // 3)
    places = np.concatenate(
        [np.arange(min(in_full, count)), np.arange(in_full, count, CLEAR_CASES_PER_TRY)]
    )
    return order[places], np.diff(places, append=count) / count


def plans(trials: list[Trial], exact: Outputs, weights: Array) -> Iterator[Plan]:
    """Each trial alone and, for a classifier, each chain that re-runs close calls.

    The rows and `weights` are those of `telling_pictures`.
    """
    if not has_classes(exact):
        for trial in trials:
            yield Plan((Stage(trial.schedule),), trial.seconds, distortion(trial.outputs, exact))
        return
    trials = sorted(trials, key=lambda trial: trial.seconds)
    simulated = [_simulate(trial.outputs.logits, exact.logits) for trial in trials]

    def extend(
        stages: tuple[Stage, ...], cost: float, loss: float, waiting: Array, first: int
    ) -> Iterator[Plan]:
        """`waiting` is the weight of each simulated picture that no stage has settled."""
        for index, (margin, is_wrong) in itertools.islice(enumerate(simulated), first, None):
            schedule, spent = trials[index].schedule, cost + trials[index].seconds * waiting.sum()
            whole = (*stages, Stage(schedule))
            yield Plan(
                whole, spent * COST_OF_A_STAGE ** len(stages), loss + waiting[is_wrong].sum()
            )
            if len(whole) == MAX_STAGES or index == len(trials) - 1 or not waiting.any():
                continue
            thresholds = np.quantile(margin, RERUN_SHARES, weights=waiting, method="inverted_cdf")
            for threshold in np.unique(thresholds).tolist():
                goes_on = margin < threshold
                lost = loss + waiting[is_wrong & ~goes_on].sum()
                chain = (*stages, Stage(schedule, threshold))
                yield from extend(chain, spent, lost, waiting * goes_on, index + 1)

    yield from extend((), 0.0, 0.0, weights.repeat(NEIGHBOURHOOD) / NEIGHBOURHOOD, 0)


def _simulate(logits: Array, exact: Array) -> tuple[Array, Array]:
    """Margins and wrong answers when each picture also gets the errors of its neighbours.

    A few hundred pictures hold only a dozen disagreements, too few to set thresholds by. Errors
    depend on how close a call is, so they are shared among pictures of similar exact margin.
    """
    logits = np.nan_to_num(logits)
    ranked = np.argsort(-exact, 1, kind="stable")
    exact, logits = (np.take_along_axis(values, ranked, 1) for values in (exact, logits))
    last = min(CLASSES_SIMULATED, exact.shape[1]) - 1
    logits[:, last] = logits[:, last:].max(1)  # stands for all the remaining classes
    exact, errors = exact[:, : last + 1], (logits - exact)[:, : last + 1]
    neighbours = np.lib.stride_tricks.sliding_window_view(
        np.pad(np.arange(len(exact)), NEIGHBOURHOOD // 2, "symmetric"), NEIGHBOURHOOD
    )
    mixed = (exact[:, None] + errors[neighbours]).reshape(-1, last + 1)
    return top_two_margin(mixed), mixed.argmax(1) != 0
