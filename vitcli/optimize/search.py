"""Running candidate forms of a model, and proposing plans from how they did."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from vitcli.checkpoints import Checkpoint
from vitcli.engines import Engine, LoadedModel, Outputs, open_engine
from vitcli.engines.engine import joined
from vitcli.optimize import planning
from vitcli.optimize.calibration import Quantised
from vitcli.optimize.planning import Plan, Trial
from vitcli.optimize.schedules import SHAPES, Schedule, schedule_for
from vitcli.progress import Progress
from vitcli.spec import Stage
from vitcli.vectors import Array, Tensors

SHAPE_PICTURES, SHAPE_COST = 64, 0.5
COSTS = (0.37, 0.43, 0.5, 0.58, 0.74)
# With merging, int8 may use this much of the allowed disagreement. Merging buys more with the rest.
INT8_SHARE = 0.65
# Shares of the allowed disagreement to plan for, one after another while the verdict is a miss.
RETREAT = (1.0, 0.75, 0.5)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bench:
    model: LoadedModel
    progress: Progress

    def run(self, engine: Engine, pixels: Array, description: str) -> tuple[Outputs, float]:
        """The outputs, and the seconds for one picture with every core busy."""
        size = engine.batch_size
        batches = [pixels[at : at + size] for at in range(0, len(pixels), size)]
        self.progress.start(description, len(pixels))
        with ThreadPoolExecutor(engine.threads) as pool:
            list(pool.map(engine.run, batches[:1] * engine.threads))  # first runs are slow
            parts, started = [], time.perf_counter()
            for part in pool.map(engine.run, batches):
                parts.append(part)
                self.progress.advance(len(part.logits))
        return joined(parts), (time.perf_counter() - started) / len(pixels)

    def try_stages(
        self, tensors: Tensors, stages: tuple[Stage, ...], pixels: Array, description: str
    ) -> tuple[Outputs, float]:
        self.progress.start(f"{description}: compiling")
        spec = replace(self.model.spec, stages=stages)
        candidate = Checkpoint(self.model.checkpoint.name, spec, (), lambda: tensors)
        return self.run(open_engine(candidate, self.model.options), pixels, description)


class Search:
    """Sees only the search half of the pictures."""

    def __init__(self, bench: Bench, pixels: Array, exact: Outputs) -> None:
        chosen, self.weights = planning.telling_pictures(exact)
        self.bench, self.pixels, self.exact = bench, pixels[chosen], exact.rows(chosen)

    def proposals(
        self, quantised: Quantised, budget: float, merge: bool
    ) -> Iterator[tuple[list[str], Plan]]:
        """The layers to leave in floating point and a plan, from the fastest to the safest."""
        levels = list(quantised.levels())
        for spared in levels:
            tensors = quantised.tensors(spared)
            trials = [self._trial(tensors, (), self.pixels, f"int8, {len(spared)} layers spared")]
            (unmerged,) = planning.plans(trials, self.exact, self.weights)
            log.debug("%d layers spared: %s", len(spared), unmerged)
            if unmerged.loss > budget * (INT8_SHARE if merge else 1) and spared is not levels[-1]:
                continue
            if merge and unmerged.loss <= budget:
                trials += self._merging_trials(tensors)
                merge = False  # trying it again at a later level would take minutes
            plans = list(planning.plans(trials, self.exact, self.weights))
            fastest = (
                min(
                    (p for p in plans if p.loss <= share * budget),
                    key=lambda p: p.cost,
                    default=unmerged,
                )
                for share in RETREAT
            )
            for plan in {plan.stages: plan for plan in (*fastest, unmerged)}.values():
                log.debug("Proposing %s", plan)
                yield spared, plan

    def _trial(
        self, tensors: Tensors, schedule: Schedule, pixels: Array, description: str
    ) -> Trial:
        return Trial(
            schedule, *self.bench.try_stages(tensors, (Stage(schedule),), pixels, description)
        )

    def _merging_trials(self, tensors: Tensors) -> list[Trial]:
        """Find the best shape of schedule at one cost, then try that shape at several."""
        spec, few = (
            self.bench.model.spec,
            slice(None, None, len(self.pixels) // SHAPE_PICTURES or 1),
        )
        shapes = {schedule_for(shape, SHAPE_COST, spec): shape for shape in SHAPES}
        distortions = {}
        for number, (schedule, shape) in enumerate(shapes.items(), 1):
            trial = self._trial(
                tensors, schedule, self.pixels[few], f"Shape {number}/{len(shapes)}"
            )
            distortions[shape] = planning.distortion(trial.outputs, self.exact.rows(few))
        log.debug("Distortion by shape: %s", distortions)
        best = min(distortions, key=distortions.__getitem__)
        schedules = dict.fromkeys(schedule_for(best, cost, spec) for cost in COSTS)
        return [
            self._trial(tensors, schedule, self.pixels, f"Schedule {number}/{len(schedules)}")
            for number, schedule in enumerate(schedules, 1)
        ]
