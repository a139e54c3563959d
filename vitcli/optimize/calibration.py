"""From a few pictures to the stored values of lossy stages: int8 grids and narrowed directions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vitcli.model.lossy import INT8, NARROW, narrowed, weight_steps
from vitcli.optimize.narrowing import Narrowing
from vitcli.optimize.quantising import InputStatistics, input_grid, pixel_grid, rounding_harm
from vitcli.optimize.watching import Watcher
from vitcli.progress import SILENT
from vitcli.spec import ModelSpec
from vitcli.vectors import Array, Tensors

# Pictures for each purpose, for a model of 196 patches; others take about as many patches.
CALIBRATION_PICTURES, TRIAL_PICTURES, RANGE_PICTURES = 100, 20, 32
LEAST_SCALE = 0.4
RANGE_FLOORS = (0.99, 0.9, 0.5)
# A trial of a few pictures understates clipping, so a narrower range has to win clearly.
CLEAR_WIN = 2.0
HARM_KEPT_PER_LEVEL = 0.3


class Calibration:
    def __init__(self, floats: Tensors, pixels: Array, watcher: Watcher, narrows: bool) -> None:
        spec, self.floats, self._watcher = watcher.spec, floats, watcher
        scale = max(196 / spec.num_patches, LEAST_SCALE)
        trials = min(round(TRIAL_PICTURES * scale), len(pixels) // 3)
        self._for_ranges = round(RANGE_PICTURES * scale)
        count = round(CALIBRATION_PICTURES * scale) if narrows else self._for_ranges
        self._pixels = pixels[trials : trials + count]
        self._narrowing = Narrowing(floats, spec.architecture.encoder.depth) if narrows else None
        watcher.progress.start("Calibrating", trials + len(self._pixels))
        options = _grid_options(floats, _statistics(self._learnt()), pixels, spec, RANGE_FLOORS)
        self.grids: Tensors = {}
        self.harm: dict[str, float] = {}
        """The squared error that each layer adds to the answer, to first order."""
        for name, harms in self._harms(options, pixels[:trials]).items():
            widest_good = int((harms <= CLEAR_WIN * harms.min()).int().argmax())
            self.grids[name], self.harm[name] = (
                options[name][widest_good],
                float(harms[widest_good]),
            )

    def levels(self) -> Iterator[list[str]]:
        """Ever longer lists of layers to leave in floating point, starting with none."""
        order = sorted(self.harm, key=lambda n: -self.harm[n] / self.floats[f"{n}.weight"].numel())
        spared, remaining = 0, sum(self.harm.values())
        yield []
        while True:
            goal = remaining * HARM_KEPT_PER_LEVEL
            while spared < len(order) and remaining >= goal:
                remaining -= self.harm[order[spared]]
                spared += 1
            if spared == len(order):
                return
            yield order[:spared]

    def int8(self, spared: Sequence[str]) -> Tensors:
        return {f"{INT8}.{name}": grid for name, grid in self.grids.items() if name not in spared}

    def narrow(self, shares: Sequence[float], price: float, spared: Sequence[str]) -> Tensors:
        """See `Narrowing.bases`. Empty where no narrowing is worth the price."""
        if not (bases := self._narrowing.bases(shares, price) if self._narrowing else {}):
            return {}
        tensors, depth = narrowed(self.floats, bases), 1 + max(int(k.split(".")[1]) for k in bases)
        pixels = self._pixels[: self._for_ranges]
        self._watcher.progress.start("Narrowing", len(pixels))
        changed = {k for k, tensor in tensors.items() if tensor is not self.floats.get(k)}
        statistics = _statistics(
            {name: x for name, x in inputs.items() if f"{name}.weight" in changed}
            for inputs in self._watcher.inputs(tensors, pixels, depth)
        )
        grids = {
            f"{INT8}.{name}": input_grid(tensors[f"{name}.weight"], seen, RANGE_FLOORS[-1])
            for name, seen in statistics.items()
            if name not in spared
        }
        return {f"{NARROW}.{name}": tensor for name, tensor in (bases | grids).items()}

    def _learnt(self) -> Iterator[Tensors]:
        """The layers' inputs, from a pass that also teaches narrowing."""
        for seen in self._watcher.layers(self.floats, self._pixels):
            if self._narrowing:
                self._narrowing.learn(seen)
            yield {name: layer.inputs for name, layer in seen.items()}

    def _harms(self, options: dict[str, list[Tensor]], pixels: Array) -> Tensors:
        row_steps = {
            name: [weight_steps(self.floats[f"{name}.weight"] * grid[1]) for grid in grids]
            for name, grids in options.items()
        }
        harms: Tensors = defaultdict(lambda: torch.zeros(()))
        for seen in self._watcher.layers(self.floats, pixels):
            for name, layer in seen.items():
                pairs = zip(options[name], row_steps[name], strict=True)
                harms[name] = harms[name] + torch.stack([rounding_harm(layer, *p) for p in pairs])
            if self._narrowing:
                self._narrowing.weigh(seen)
        return harms


def quick_int8(floats: Tensors, pixels: Array, spec: ModelSpec, bfloat16: bool) -> Tensors:
    """Every layer's grid from its ranges alone, for a caller that checks the result."""
    watcher = Watcher(spec, bfloat16, SILENT)
    statistics = _statistics(watcher.inputs(floats, pixels, spec.architecture.encoder.depth))
    options = _grid_options(floats, statistics, pixels, spec, RANGE_FLOORS[1:2])
    return {f"{INT8}.{name}": grid for name, (grid,) in options.items()}


def _statistics(batches: Iterable[Tensors]) -> dict[str, InputStatistics]:
    statistics: dict[str, InputStatistics] = {}
    for inputs in batches:
        for name, x in inputs.items():
            statistics[name] = InputStatistics.of(x, statistics.get(name))
    return statistics


def _grid_options(
    floats: Tensors,
    statistics: dict[str, InputStatistics],
    pixels: Array,
    spec: ModelSpec,
    floors: Sequence[float],
) -> dict[str, list[Tensor]]:
    options = {
        name: [input_grid(floats[f"{name}.weight"], seen, floor) for floor in floors]
        for name, seen in statistics.items()
    }
    if "patch" in options and pixels.dtype == np.uint8:
        options["patch"] = [pixel_grid(statistics["patch"], spec.preprocessing)]
    return options
