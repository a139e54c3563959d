"""Finding the stages with which a run is cheapest. It sees only the search half of the pictures."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitcli.engines import Outputs
from vitcli.engines.checks import Criterion
from vitcli.optimize import planning
from vitcli.optimize.calibration import Calibration
from vitcli.optimize.schedules import relative_cost, schedule_for
from vitcli.optimize.trials import Bench, Trial
from vitcli.optimize.watching import answer_errors
from vitcli.spec import Form, Stage
from vitcli.vectors import Array, Tensors

COSTS, FIRST_COST = (0.3, 0.39, 0.49, 0.59, 0.7, 0.84), 0.49
# With few tokens, reading the weights takes most of the time, so pictures share it.
MERGED_ROWS = 6
# Each stage is one more model to load, hold and check, so it has to earn that.
COST_OF_A_STAGE = 1.03
# Floating-point layers are tried once int8 alone costs this much more than its own time.
WORTH_SPARING = 1.15

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    trials: tuple[Trial, ...]
    stored: Tensors
    spared: Sequence[str]
    cost: float


@dataclass(frozen=True)
class Search:
    bench: Bench
    calibration: Calibration
    pixels: Array
    criteria: Sequence[Criterion]
    """The first is planned for. Runs that keep another start from its errors too."""
    exact_seconds: float

    def unmerged(self, forms: Sequence[Form]) -> Plan:
        """int8 with all tokens, but for the layers that cost more in checks than they save."""
        form = self.bench.fastest_form(self.calibration.int8([]), self.pixels, forms)
        plans: list[Plan] = []
        for spared in self.calibration.levels():
            stored, description = (
                self.calibration.int8(spared),
                f"int8, {len(spared)} layers spared",
            )
            trial = self.bench.trial(stored, Stage(form=form), self.pixels, description)
            if not plans:
                doubtful = planning.in_doubt(self.criteria[0], trial.outputs)
                exact, _ = self.bench.time(
                    self.bench.model.engine, self.pixels[doubtful], "Close calls"
                )
            plans.append(
                plan := self._plan([self._measured(trial, doubtful, exact)], stored, spared)
            )
            is_best = plan.cost <= min(other.cost for other in plans)
            if not is_best or plan.cost < WORTH_SPARING * plan.trials[0].stage.cost:
                break
        return min(plans, key=lambda plan: plan.cost)

    def merged(self, base: Plan, narrowing_factors: Sequence[float]) -> Plan:
        """With a merged, and perhaps narrowed, stage in front; `base` where none pays."""
        spec, (last,) = self.bench.model.spec, base.trials
        form, costs = replace(last.stage.form or Form(), rows=MERGED_ROWS), dict[int, float]()
        at: int | None = COSTS.index(FIRST_COST)
        best = None
        while at is not None:  # downhill, to a cost whose neighbours are both worse
            plan = self._in_front(Stage(schedule_for(COSTS[at], spec), form=form), {}, base)
            best, costs[at] = _cheaper(best or plan, plan), plan.cost
            centre = min(costs, key=costs.__getitem__)
            at = next(
                (n for n in (centre + 1, centre - 1) if n not in costs and 0 <= n < len(COSTS)),
                None,
            )
        assert best
        stage, schedule = best.trials[0].stage, best.trials[0].stage.kept_patches
        # Narrowing may do harm for the work that it saves, in proportion to what merging does.
        blocks_saved = len(schedule) * max(1 - relative_cost(schedule, spec), 0.01)
        price = answer_errors(*best.trials[0].outputs, last.outputs) ** 2 / blocks_saved
        shares = [kept / spec.num_patches for kept in schedule]
        for factor in narrowing_factors:
            if narrow := self.calibration.narrow(shares, factor * price, base.spared):
                plan = self._in_front(replace(stage, narrowed=True), narrow, base)
                if plan.cost < best.cost:
                    return _cheaper(base, plan)
        return _cheaper(base, best)

    def _in_front(self, stage: Stage, narrow: Tensors, base: Plan) -> Plan:
        (last,), description = base.trials, "Narrowed" if narrow else "Merged"
        trial = self.bench.trial(base.stored | narrow, stage, self.pixels, description)
        # A run mixes close calls with spot checks, and here the better answers cost nothing.
        doubtful = planning.in_doubt(self.criteria[0], trial.outputs, share=0.5)
        trial = self._measured(trial, doubtful, last.outputs.rows(doubtful))
        return self._plan([trial, last], base.stored | narrow, base.spared)

    def _measured(self, trial: Trial, rows: Array, better: Outputs) -> Trial:
        errors = planning.usual_errors(self.criteria, trial.outputs.rows(rows), better)
        cost = trial.seconds / self.exact_seconds
        return replace(trial, stage=replace(trial.stage, cost=cost, errors=errors))

    def _plan(self, trials: Sequence[Trial], stored: Tensors, spared: Sequence[str]) -> Plan:
        losses: list[Array] = []
        criterion, later = self.criteria[0], dict.fromkeys(trials[0].stage.errors, 0.0)
        for trial in reversed(trials):
            later = {
                k: criterion.combined(size, later[k]) for k, size in trial.stage.errors.items()
            }
            losses.insert(0, planning.expected_losses(criterion, trial.outputs, later))
        cost = planning.chain_cost(losses, [t.stage.cost for t in trials], criterion.allowed)
        log.debug("%s costs %.3f", trials[0].stage, cost)
        return Plan(tuple(trials), stored, spared, cost * COST_OF_A_STAGE ** (len(trials) - 1))


def _cheaper(first: Plan, second: Plan) -> Plan:
    return first if first.cost <= second.cost else second
