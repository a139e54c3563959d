"""A real, checked run of a plan on pictures that the search never saw."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vitcli.classes.criteria import Choice
from vitcli.engines import Engine, LoadedModel, Outputs
from vitcli.engines.checked import CheckedRun
from vitcli.engines.checks import Checks, Criterion
from vitcli.engines.engine import joined
from vitcli.engines.pipeline import Row
from vitcli.errors import UsageError
from vitcli.images.sources import Source
from vitcli.optimize.search import Plan
from vitcli.progress import Progress
from vitcli.vectors import Array

Z_95 = 1.96
# A plan that leaves this share of the pictures to the exact model saves nothing.
MOST_EXACT = 0.9


class _Chain(Engine):
    """The engines that the search has compiled already, as one model's stages."""

    def __init__(self, model: LoadedModel, plan: Plan) -> None:
        super().__init__(
            replace(model.spec, stages=tuple(t.stage for t in plan.trials)), model.options
        )
        self.engines = [*(trial.engine for trial in plan.trials), model.engine]
        self.batch_size = self.engines[0].batch_size

    def rows_of(self, stage: int) -> int:
        return self.engines[stage].batch_size

    def run_stage(self, pixels: Array, stage: int) -> Outputs:
        return self.engines[stage].run(pixels)


class Judge:
    def __init__(self, model: LoadedModel, sources: Sequence[Source], progress: Progress) -> None:
        self.model, self.sources, self.progress = model, sources, progress
        self.exact, self.exact_seconds = self._timed(model.rows(sources), "Exact answers")

    def verdict(self, plan: Plan, criterion: Criterion) -> tuple[bool, dict[str, Any]]:
        """Whether the plan may be kept, and what was measured.

        A run's own checks keep the promise, so only a miss beyond chance counts against a plan.
        """
        checks = Checks.begin(criterion, plan.trials)
        run = CheckedRun(
            replace(self.model.loader, fast_decode=True), _Chain(self.model, plan), checks
        )
        outputs, seconds = self._timed(run.rows(self.sources), "Unseen pictures")
        rows = range(len(self.sources))
        losses = np.array([criterion.loss(outputs.rows(r), self.exact.rows(r)) for r in rows])
        least, most = interval(losses, is_share=isinstance(criterion, Choice))
        report = {
            "speed_up": round(self.exact_seconds / seconds, 2),
            "pictures_per_second": round(1 / seconds, 1),
            "measure": criterion.measure,
            "target": checks.target,
            "agreement": criterion.stated(float(losses.mean())),
            "agreement_95_interval": sorted(
                round(criterion.stated(end), 4) for end in (least, most)
            ),
            "unseen_pictures": len(losses),
            "stage_shares": [round(share, 3) for share in checks.shares],
        }
        if outputs.logits.size:
            errors = np.abs(outputs.logits - self.exact.logits)
            report |= {
                "mean_logit_error": float(errors.mean()),
                "max_logit_error": float(errors.max()),
            }
        return least <= criterion.allowed and checks.shares[-1] < MOST_EXACT, report

    def _timed(self, rows: Iterable[Row], description: str) -> tuple[Outputs, float]:
        """The outputs of a run, and its seconds for one picture."""
        started, parts = time.perf_counter(), []
        for source, row in self.progress.track(rows, description, len(self.sources)):
            if isinstance(row, str):
                raise UsageError(f"{source.name}: {row}")
            parts.append(Outputs(row.logits[None], row.embeddings[None]))
        return joined(parts), (time.perf_counter() - started) / len(parts)


def interval(losses: Array, is_share: bool) -> tuple[float, float]:
    """95% confidence in the mean: Wilson's for a share, the normal one otherwise."""
    mean, count = float(losses.mean()), len(losses)
    reach = Z_95 * float(losses.std(ddof=1)) / math.sqrt(count)
    if is_share:
        pull = Z_95**2 / count
        reach = Z_95 * math.sqrt(mean * (1 - mean) / count + pull / (4 * count)) / (1 + pull)
        mean = (mean + pull / 2) / (1 + pull)
    return max(0.0, mean - reach), mean + reach
