"""Deciding how exactly each picture of a run has to be answered, to keep the run's agreement.

Each picture adds its allowance to a balance, and each lossy answer takes its expected loss out.
An answer that would take too much of the balance goes on to the next stage. That shows the error
of the stage before it, and spot checks show the errors that no close call would.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import ClassVar

from vitcli.engines.engine import Outputs
from vitcli.spec import Stage

# Of the allowed loss; the rest covers chance and errors that have not been seen yet.
SHARE_SPENT, SHARE_SPENT_IF_UNFAMILIAR = 0.97, 0.8
# Pictures are familiar while errors stay near the stored ones, and most first answers stand.
FAMILIAR_ERRORS, FAMILIAR_RERUNS = 1.5, 0.45
# One answer may take this share of the balance, less where follow-ups report back late.
PICTURES_AHEAD = 32
# Easy pictures must not pay for a long stretch of hard ones: allowances saved, at the most.
MOST_SAVED = 10
MEMORY, FEWEST_SAMPLES = 64, 2
LONGEST_UNCHECKED = 40
# Log odds that a stage is wrong where it looks sure. Above the first, all its answers are checked.
DISTRUSTED_FROM, MOST_DISTRUST = 1.0, 6.0
# The exact model checks once in this many pictures, where a re-run counts as several.
EXACT_EVERY, RERUN_COUNTS_AS = 1000, 8

NEVER = -1.0

Sizes = Mapping[str, float]
"""The size of an error, for each thing that a decision rests on."""


class Criterion(ABC):
    """What the user takes from one row of outputs, and so what a run has to keep."""

    measure: str
    allowed: float
    """The mean loss that the run may have."""
    surprise: ClassVar[float]
    """An error of this many times the usual size means that the pictures have changed."""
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


@dataclass(frozen=True)
class Verdict:
    """All that decides one picture's way, so that any thread may take it there at any time."""

    criterion: Criterion
    usual: Sequence[Sizes]
    limits: Sequence[float]
    """The expected loss up to which each stage's answer stands."""
    is_spot_check: bool
    reserved: float
    """What was taken from the balance for the answer that is still to come."""

    def accepts(self, stage: int, answer: Outputs) -> float | None:
        """The answer's expected loss, if it stands."""
        if stage == len(self.limits):
            return 0.0
        loss = self.criterion.expected_loss(answer, self.usual[stage])
        return loss if loss <= self.limits[stage] else None


class Monitor:
    """Depends on nothing but the order of its calls."""

    def __init__(self, stages: Sequence[Stage], criterion: Criterion) -> None:
        self.criterion, self.stages = criterion, stages
        self.allowance = SHARE_SPENT * criterion.allowed
        self.first_stage = self._first_worth_running()
        self._balance = self._follow_up_loss = self._rerun_share = 0.0
        # Checks are frequent while few pictures of the present kind have been seen.
        self._seen = self._unchecked = self._since_exact = 0
        self._errors = [
            {name: (size, float(FEWEST_SAMPLES)) for name, size in stage.errors.items()}
            for stage in stages
        ]
        self._usual, self._distrust = self._usual_errors(), [0.0] * len(stages)

    def judge(self, answer: Outputs | None, lag: int) -> float | Verdict:
        """The expected loss of the first stage's answer if it stands, else how to go on."""
        first, horizon = self.first_stage, PICTURES_AHEAD + lag / 8
        self._balance = min(self._balance, horizon * MOST_SAVED * self.allowance)
        spare = self._balance / horizon
        self._balance += self.allowance
        self._seen, self._since_exact = self._seen + 1, self._since_exact + 1
        costs = [stage.cost for stage in self.stages] + [1.0]
        # A dearer next stage is worth a higher risk.
        limits = [
            max(self.allowance + spare * cost / costs[first + 1], self.allowance / 4)
            if distrust < DISTRUSTED_FROM
            else NEVER
            for cost, distrust in zip(costs[1:], self._distrust, strict=True)
        ]
        loss = self.criterion.expected_loss(answer, self._usual[first]) if answer else math.inf
        stands = loss <= limits[first]
        self._rerun_share += ((not stands) - self._rerun_share) / min(self._seen, MEMORY)
        if stands and self._unchecked < min(LONGEST_UNCHECKED, 1 + self._seen // 2):
            self._balance -= loss
            self._unchecked += 1
            return loss
        self._unchecked, self._since_exact = 0, self._since_exact + RERUN_COUNTS_AS
        if is_due := self._since_exact >= min(EXACT_EVERY, 2 * self._seen):
            self._since_exact, limits = 0, [NEVER] * len(limits)
        self._balance -= self._follow_up_loss
        return Verdict(self.criterion, self._usual, limits, stands or is_due, self._follow_up_loss)

    def learn(self, verdict: Verdict, answers: Mapping[int, Outputs], loss: float) -> None:
        """From a picture's answers at each stage that it went through."""
        self._balance += verdict.reserved - loss
        self._follow_up_loss += (loss - self._follow_up_loss) / MEMORY
        for stage in sorted(answers.keys() & {later - 1 for later in answers}):
            answer, better, known = answers[stage], answers[stage + 1], self._errors[stage]
            expected = self.criterion.expected_loss(answer, verdict.usual[stage])
            evidence = self.criterion.evidence(expected, self.criterion.loss(answer, better))
            self._distrust[stage] = min(max(self._distrust[stage] + evidence, 0), MOST_DISTRUST)
            weight = self.criterion.weight(expected) if stage == self.first_stage else 1.0
            for name, error in self.criterion.errors(answer, better).items():
                size, count = known.get(name, (0.0, 0.0))
                if count >= FEWEST_SAMPLES and error > self.criterion.surprise * size:
                    self._start_afresh(stage)
                    count = FEWEST_SAMPLES
                count = min(count + weight, MEMORY)
                known[name] = size + (error - size) * weight / count, count
        self._usual = self._usual_errors()
        share = SHARE_SPENT if self._is_familiar() else SHARE_SPENT_IF_UNFAMILIAR
        self.allowance = share * self.criterion.allowed

    def _is_familiar(self) -> bool:
        stored, known = self.stages[self.first_stage].errors, self._errors[self.first_stage]
        return self._rerun_share <= FAMILIAR_RERUNS and all(
            size <= FAMILIAR_ERRORS * stored.get(name, 0.0) for name, (size, _) in known.items()
        )

    def _start_afresh(self, stage: int) -> None:
        self._seen = min(self._seen, 2 * RERUN_COUNTS_AS)
        for known in self._errors[stage:]:
            known.update({k: (size, min(n, FEWEST_SAMPLES)) for k, (size, n) in known.items()})

    def _usual_errors(self) -> list[Sizes]:
        """Against the exact model: a stage has the errors of those after it too."""
        usual: list[Sizes] = []
        for stage, known in zip(reversed(self.stages), reversed(self._errors), strict=True):
            # Few samples tend to miss the large errors, the more so with no stored size to start
            # from. And a size that is too small brings no re-runs that would correct it.
            own = {
                k: size * (1 + (4 / n**1.5 if k in stage.errors else self.criterion.scatter / n))
                for k, (size, n) in known.items()
                if n >= FEWEST_SAMPLES
            }
            later = usual[0] if usual else dict.fromkeys(own, 0.0)
            usual.insert(
                0, {k: self.criterion.combined(own[k], later[k]) for k in own if k in later}
            )
        return usual

    def _first_worth_running(self) -> int:
        """Where the loss is the error itself, a stage with far too much of it answers too few."""
        measure, last = self.criterion.measure, len(self.stages) - 1
        errors = [stage.errors.get(measure, 0.0) for stage in self.stages]
        return next((at for at, error in enumerate(errors) if error <= 2 * self.allowance), last)
