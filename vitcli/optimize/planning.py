"""What a chain of stages would cost a run that keeps its promise, from trials of each."""

from collections.abc import Sequence

import numpy as np

from vitcli.engines import Outputs
from vitcli.engines.checks import Criterion, Sizes
from vitcli.engines.monitor import SHARE_SPENT
from vitcli.vectors import Array

FEWEST_IN_DOUBT, SHARE_IN_DOUBT = 32, 0.2
PRICES = np.geomspace(1e-3, 1e3, 200)


def expected_losses(criterion: Criterion, outputs: Outputs, usual: Sizes) -> Array:
    rows = range(len(outputs.logits))
    return np.array([criterion.expected_loss(outputs.rows(row), usual) for row in rows])


def in_doubt(criterion: Criterion, outputs: Outputs, share: float = SHARE_IN_DOUBT) -> Array:
    """The rows that a run would first look at again, and so would measure errors on."""
    names = criterion.errors(outputs.rows(0), outputs.rows(0))
    losses = expected_losses(criterion, outputs, dict.fromkeys(names, 1.0))
    count = max(FEWEST_IN_DOUBT, round(share * len(losses)))
    return np.argsort(-losses, kind="stable")[:count]


def usual_errors(
    criteria: Sequence[Criterion], outputs: Outputs, better: Outputs
) -> dict[str, float]:
    usual: dict[str, float] = {}
    for criterion in criteria:
        rows = range(len(outputs.logits))
        errors = [criterion.errors(outputs.rows(row), better.rows(row)) for row in rows]
        # A stage that overflows has to lose, and the file has to stay valid JSON.
        usual |= {
            k: float(np.nan_to_num(np.mean([e[k] for e in errors]), nan=1e9)) for k in errors[0]
        }
    return usual


def chain_cost(losses: Sequence[Array], costs: Sequence[float], allowed: float) -> float:
    """The mean cost of a picture, where the exact model's is 1.

    `losses` are each stage's expected ones. An answer stands if going on costs more than it saves,
    at some price for loss. Two neighbouring prices mix, as the balance of a run makes them do.
    """
    spent, lost = np.ones((len(PRICES), len(losses[0]))), np.zeros((len(PRICES), len(losses[0])))
    prices = PRICES[:, None] / max(allowed, 1e-12)
    for loss, cost in zip(reversed(losses), reversed(costs), strict=True):
        stands = loss * prices <= spent + lost * prices
        spent, lost = cost + np.where(stands, 0, spent), np.where(stands, loss, lost)
    lost, firsts = np.unique(lost.mean(1), return_index=True)
    return float(np.interp(SHARE_SPENT * allowed, lost, spent.mean(1)[firsts]))
