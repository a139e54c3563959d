"""What an optimised model's run has to keep, and the record of how it went."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import ClassVar

from vitcli.engines.engine import Outputs

Sizes = Mapping[str, float]
"""The size of an error, for each thing that a decision rests on."""


class Criterion(ABC):
    """What the user takes from one row of outputs, and so what a run has to keep."""

    measure: str
    allowed: float
    """The mean loss that the run may have."""
    surprise: ClassVar[float]
    """Errors that exceed twice their usual size by this many sizes, in all, prove a change."""
    scatter: ClassVar[float]
    """With no stored size, the mean of n errors is raised by this over n."""

    @abstractmethod
    def loss(self, answer: Outputs, exact: Outputs) -> float: ...

    @abstractmethod
    def errors(self, answer: Outputs, better: Outputs) -> Sizes: ...

    @abstractmethod
    def expected_loss(self, answer: Outputs, usual: Sizes) -> float:
        """Infinite while the usual size of an error is not known."""

    def evidence(self, expected_loss: float, loss: float) -> float:
        """The log odds that one re-run gives for `expected_loss` being too low in general."""
        return 0.0

    def weight(self, expected_loss: float) -> float:
        """How much the error of a re-run says about the first answers that stand."""
        return 1.0

    @staticmethod
    def combined(first: float, second: float) -> float:
        """The size of two independent errors together."""
        return math.hypot(first, second)

    def stated(self, loss: float) -> float:
        """A mean loss in the terms of `measure`."""
        return 1 - loss


@dataclass
class Checks:
    """How an optimised model's run went, so far."""

    criterion: Criterion = field(repr=False)
    answered: list[int]
    """Pictures by the stage that gave their answer. The last is the exact model."""
    spot_checks: int = 0
    expected_loss: float = 0.0

    @classmethod
    def begin(cls, criterion: Criterion, stages: Sized) -> "Checks":
        return cls(criterion, [0] * (len(stages) + 1))

    @property
    def measure(self) -> str:
        return self.criterion.measure

    @property
    def target(self) -> float:
        return self.criterion.stated(self.criterion.allowed)

    @property
    def estimate(self) -> float:
        return self.criterion.stated(self.expected_loss / max(1, sum(self.answered)))

    @property
    def shares(self) -> list[float]:
        return [count / max(1, sum(self.answered)) for count in self.answered]

    def add(self, answered: Sequence[int], spot_checks: int, expected_loss: float) -> None:
        self.answered = [a + b for a, b in zip(self.answered, answered, strict=True)]
        self.spot_checks += spot_checks
        self.expected_loss += expected_loss

    def __str__(self) -> str:
        form = ".1%" if self.measure == "agreement" else "#.4g"
        *lossy, exact = (f"{share:.1%}" for share in self.shares)
        stages = "".join(f"stage {number} {share}, " for number, share in enumerate(lossy, 1))
        return (
            f"Estimated {self.measure} {self.estimate:{form}} (target {self.target:{form}}), with "
            f"{self.spot_checks} spot checks. Answered by {stages}the exact model {exact}."
        )
