"""Deciding how exactly each picture of a run has to be answered, to keep the run's agreement.

Each picture adds its allowance to a balance, and each lossy answer takes its expected loss out.
An answer that would take too much of the balance goes on to the next stage. That shows the error
of the stage before it, and spot checks show the errors that no close call would.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vitcli.engines.checks import Criterion, Sizes
from vitcli.engines.engine import Outputs
from vitcli.engines.error_size import ErrorSize
from vitcli.spec import Stage

# Of the allowed loss; the rest covers chance and errors that have not been seen yet.
SHARE_SPENT, SHARE_SPENT_IF_UNFAMILIAR = 0.97, 0.8
# Pictures are familiar while errors stay near the stored ones, and most first answers stand.
FAMILIAR_ERRORS, FAMILIAR_RERUNS = 1.5, 0.45
# One answer may take this share of the balance, less where follow-ups report back late.
PICTURES_AHEAD = 32
# Easy pictures must not pay for a long stretch of hard ones: allowances saved, at the most.
MOST_SAVED = 10
RECENT = 64
# Close calls have larger errors than the answers that stand, so spot checks count for more.
LONGEST_UNCHECKED, SPOT_CHECK_WEIGHT = 36, 2.0
# An answer is taken back if the checks just before it raise its expected loss by this factor.
HINDSIGHT = 3.0
# Log odds that a stage is wrong where it looks sure. Above the first, all its answers are checked.
DISTRUSTED_FROM, MOST_DISTRUST = 2.0, 6.0
# The exact model checks once in this many pictures, where a re-run counts as several.
EXACT_EVERY, RERUN_COUNTS_AS = 1000, 8

NEVER = -1.0


@dataclass(frozen=True)
class Verdict:
    """All that decides one picture's way, so that any thread may take it there at any time."""

    criterion: Criterion
    usual: Sequence[Sizes]
    limits: Sequence[float]
    """The expected loss up to which each stage's answer stands."""
    looked_sure: bool = False
    """Its first answer would have stood."""
    is_spot_check: bool = False
    reserved: float = 0.0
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
            {name: ErrorSize.stored(size) for name, size in stage.errors.items()}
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
        self._rerun_share += ((not stands) - self._rerun_share) / min(self._seen, RECENT)
        if stands and self._unchecked < min(LONGEST_UNCHECKED, 1 + self._seen // 2):
            self._balance -= loss
            self._unchecked += 1
            return loss
        if stands:
            self._unchecked = 0
        self._since_exact += RERUN_COUNTS_AS
        if is_due := self._since_exact >= min(EXACT_EVERY, 2 * self._seen):
            self._since_exact, limits = 0, [NEVER] * len(limits)
        self._balance -= self._follow_up_loss
        return Verdict(
            self.criterion, self._usual, limits, stands, stands or is_due, self._follow_up_loss
        )

    def reconsider(self, answer: Outputs, loss: float) -> Verdict | None:
        """How to go on, if an answer that stood at that expected loss now looks far worse."""
        first, criterion = self.first_stage, self.criterion
        now = criterion.expected_loss(answer, self._usual[first])
        if not (
            now > HINDSIGHT * max(loss, criterion.allowed)
            or self._distrust[first] >= DISTRUSTED_FROM
            or any(size.is_suspect for size in self._errors[first].values())
        ):
            return None
        limits = [self.allowance if d < DISTRUSTED_FROM else NEVER for d in self._distrust]
        return Verdict(criterion, self._usual, limits)

    def learn(self, verdict: Verdict, answers: Mapping[int, Outputs], loss: float) -> None:
        """From a picture's answers at each stage that it went through."""
        self._balance += verdict.reserved - loss
        self._follow_up_loss += (loss - self._follow_up_loss) / RECENT
        for stage in sorted(answers.keys() & {later - 1 for later in answers}):
            answer, better, known = answers[stage], answers[stage + 1], self._errors[stage]
            expected = self.criterion.expected_loss(answer, verdict.usual[stage])
            evidence = self.criterion.evidence(expected, self.criterion.loss(answer, better))
            self._distrust[stage] = min(max(self._distrust[stage] + evidence, 0), MOST_DISTRUST)
            weight = self.criterion.weight(expected) if stage == self.first_stage else 1.0
            if stage == self.first_stage and verdict.looked_sure:
                weight = SPOT_CHECK_WEIGHT
            for name, error in self.criterion.errors(answer, better).items():
                if known.setdefault(name, ErrorSize()).add(error, weight, self.criterion.surprise):
                    self._start_afresh(stage)
        self._usual = self._usual_errors()
        share = SHARE_SPENT if self._is_familiar() else SHARE_SPENT_IF_UNFAMILIAR
        self.allowance = share * self.criterion.allowed

    def _is_familiar(self) -> bool:
        stored, known = self.stages[self.first_stage].errors, self._errors[self.first_stage]
        return self._rerun_share <= FAMILIAR_RERUNS and all(
            size.mean <= FAMILIAR_ERRORS * stored.get(name, 0.0) for name, size in known.items()
        )

    def _start_afresh(self, stage: int) -> None:
        self._seen = min(self._seen, 2 * RERUN_COUNTS_AS)
        for known in self._errors[stage + 1 :]:
            for size in known.values():
                size.forget()

    def _usual_errors(self) -> list[Sizes]:
        """Against the exact model: a stage has the errors of those after it too."""
        usual: list[Sizes] = []
        for known in reversed(self._errors):
            own = {k: e.cautious(self.criterion.scatter) for k, e in known.items() if e.is_known}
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
