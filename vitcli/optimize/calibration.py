"""From a few pictures to the stored values of lossy stages: int8 grids and narrowed directions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vitcli.model.layers import convolution, linear
from vitcli.model.lossy import INT8, NARROW, int8_layer, narrowed
from vitcli.model.weights import Linear, linear_named
from vitcli.optimize.narrowing import Narrowing
from vitcli.optimize.quantising import InputStatistics, input_grid, pixel_grid
from vitcli.optimize.watching import Watcher
from vitcli.vectors import Array, Tensors

# Pictures for each purpose, for a model of 196 patches; models with fewer take more.
CALIBRATION_PICTURES, TRIAL_PICTURES = 40, 12
RANGE_FLOORS = (0.99, 0.9, 0.5)
# A trial of a few pictures understates clipping, so a narrower range has to win clearly.
CLEAR_WIN = 2.0
HARM_KEPT_PER_LEVEL = 0.3


class Calibration:
    def __init__(self, floats: Tensors, pixels: Array, watcher: Watcher, narrows: bool) -> None:
        spec, self.floats, self._watcher = watcher.spec, floats, watcher
        scale = max(1, 196 // spec.num_patches)
        trials = min(TRIAL_PICTURES * scale, len(pixels) // 3)
        self._pixels = pixels[trials : trials + CALIBRATION_PICTURES * scale]
        self._narrowing = Narrowing(floats, spec.architecture.encoder.depth) if narrows else None
        watcher.progress.start("Calibrating", trials + len(self._pixels))
        statistics: dict[str, InputStatistics] = {}
        for seen in watcher.layers(floats, self._pixels):
            for name, layer in seen.items():
                statistics[name] = InputStatistics.of(layer.inputs, statistics.get(name))
            if self._narrowing:
                self._narrowing.learn(seen)
        options = {
            name: [input_grid(floats[f"{name}.weight"], seen, floor) for floor in RANGE_FLOORS]
            for name, seen in statistics.items()
        }
        if "patch" in options and pixels.dtype == np.uint8:
            options["patch"] = [pixel_grid(statistics["patch"], spec.preprocessing)]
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
        statistics: dict[str, InputStatistics] = {}
        self._watcher.progress.start("Narrowing", len(self._pixels))
        for inputs in self._watcher.inputs(tensors, self._pixels, depth):
            for name, x in inputs.items():
                if tensors[f"{name}.weight"] is not self.floats.get(f"{name}.weight"):
                    statistics[name] = InputStatistics.of(x, statistics.get(name))
        grids = {
            f"{INT8}.{name}": input_grid(tensors[f"{name}.weight"], seen, RANGE_FLOORS[-1])
            for name, seen in statistics.items()
            if name not in spared
        }
        return {f"{NARROW}.{name}": tensor for name, tensor in (bases | grids).items()}

    def _harms(self, options: dict[str, list[Tensor]], pixels: Array) -> Tensors:
        def exact(name: str) -> Linear:
            return replace(linear_named(self.floats, name), product=convolution)

        layers = {
            name: [replace(int8_layer(exact(name), grid), product=convolution) for grid in grids]
            for name, grids in options.items()
        }
        harms: Tensors = defaultdict(lambda: torch.zeros(()))
        for seen in self._watcher.layers(self.floats, pixels):
            for name, layer in seen.items():
                x, gradient = layer.inputs.float(), layer.output_gradient.float()
                y = linear(x, exact(name))
                errors = ((linear(x, option) - y) * gradient for option in layers[name])
                harms[name] = harms[name] + torch.stack([e.sum(-1).square().sum() for e in errors])
            if self._narrowing:
                self._narrowing.weigh(seen)
        return harms
