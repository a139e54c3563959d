"""Finding the stages with which a run is cheapest. It sees only the search half of the pictures."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitcli.engines import Outputs
from vitcli.engines.monitor import Decision
from vitcli.optimize import planning
from vitcli.optimize.calibration import Calibration
from vitcli.optimize.schedules import SHAPES, relative_cost, schedule_for
from vitcli.optimize.trials import Bench, Trial
from vitcli.optimize.watching import answer_errors
from vitcli.spec import Form, Stage
from vitcli.vectors import Array, Tensors

SHAPE_PICTURES, SHAPE_COST = 48, 0.46
COSTS = (0.33, 0.39, 0.46, 0.55, 0.66, 0.8)
# With few tokens, reading the weights takes most of the time, so pictures share it.
MERGED_ROWS = 4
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
    decisions: Sequence[Decision]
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
                doubtful = planning.in_doubt(self.decisions[0], trial.outputs)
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

    def merged(self, base: Plan, narrowing_factor: float) -> Plan:
        """With a merged and narrowed stage in front of `base`, or `base` where none pays."""
        spec, (last,) = self.bench.model.spec, base.trials
        form = replace(last.stage.form or Form(), rows=MERGED_ROWS)
        few, errors = slice(SHAPE_PICTURES), {}
        for schedule, shape in {schedule_for(s, SHAPE_COST, spec): s for s in SHAPES}.items():
            probe = self.bench.trial(
                base.stored, Stage(schedule, form=form), self.pixels[few], "Shapes"
            )
            errors[shape] = answer_errors(*probe.outputs, last.outputs.rows(few))
        shape = min(errors, key=errors.__getitem__)
        schedule = schedule_for(shape, SHAPE_COST, spec)
        # Narrowing may do as much harm for the work that it saves as merging does.
        blocks_saved = len(schedule) * max(1 - relative_cost(schedule, spec), 0.01)
        price = narrowing_factor * errors[shape] ** 2 / blocks_saved
        shares = [kept / spec.num_patches for kept in schedule]
        narrow = self.calibration.narrow(shares, price, base.spared)

        plans: dict[int, Plan] = {}
        at: int | None = COSTS.index(SHAPE_COST)
        while at is not None:
            stage = Stage(schedule_for(shape, COSTS[at], spec), form=form, narrowed=bool(narrow))
            trial = self.bench.trial(
                base.stored | narrow, stage, self.pixels, f"Schedule {len(plans) + 1}"
            )
            doubtful = planning.in_doubt(self.decisions[0], trial.outputs)
            trial = self._measured(trial, doubtful, last.outputs.rows(doubtful))
            plans[at] = self._plan([trial, last], base.stored | narrow, base.spared)
            best = min(plans, key=lambda index: plans[index].cost)
            at = next(
                (n for n in (best - 1, best + 1) if n not in plans and 0 <= n < len(COSTS)), None
            )
        return min(base, *plans.values(), key=lambda plan: plan.cost)

    def _measured(self, trial: Trial, rows: Array, better: Outputs) -> Trial:
        errors = planning.usual_errors(self.decisions, trial.outputs.rows(rows), better)
        cost = trial.seconds / self.exact_seconds
        return replace(trial, stage=replace(trial.stage, cost=cost, errors=errors))

    def _plan(self, trials: Sequence[Trial], stored: Tensors, spared: Sequence[str]) -> Plan:
        losses: list[Array] = []
        decision, later = self.decisions[0], dict.fromkeys(trials[0].stage.errors, 0.0)
        for trial in reversed(trials):
            later = {k: decision.combined(size, later[k]) for k, size in trial.stage.errors.items()}
            losses.insert(0, planning.expected_losses(decision, trial.outputs, later))
        cost = planning.chain_cost(losses, [t.stage.cost for t in trials], decision.allowed)
        log.debug("%s costs %.3f", trials[0].stage, cost)
        return Plan(tuple(trials), stored, spared, cost * COST_OF_A_STAGE ** (len(trials) - 1))
