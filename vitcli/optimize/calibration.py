"""Watching the float model on a few pictures, to quantise each layer and rank its harm."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vitcli.model.forward import forward, normalise_pixels
from vitcli.model.layers import linear
from vitcli.model.weights import Linear, Product, assemble, linear_named
from vitcli.optimize.quantising import InputStatistics, quantise
from vitcli.progress import Progress
from vitcli.spec import ModelSpec
from vitcli.vectors import Array, Tensors

# Pictures for each purpose, for a model of 196 patches; models with fewer take more.
CALIBRATION_PICTURES, TRIAL_PICTURES = 32, 12
PICTURES_AT_ONCE = 2
RANGE_FLOORS = (0.99, 0.9, 0.5)
# A trial of a few pictures understates clipping, so a narrower range has to win clearly.
CLEAR_WIN = 2.0
HARM_KEPT_PER_LEVEL = 0.3


@dataclass(frozen=True)
class Quantised:
    floats: Tensors
    layers: dict[str, Linear]
    harm: dict[str, float]
    """The squared error that each layer adds to the answer, to first order."""

    def levels(self) -> Iterator[list[str]]:
        """Ever longer lists of layers to leave in floating point, starting with none."""
        order = sorted(self.harm, key=lambda n: -self.harm[n] / self.layers[n].weight.numel())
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

    def tensors(self, spared: list[str]) -> Tensors:
        return self.floats | {
            f"{name}.{part}": tensor
            for name, layer in self.layers.items()
            if name not in spared
            for part, tensor in vars(layer).items()
            if isinstance(tensor, Tensor)
        }


def calibrate(floats: Tensors, spec: ModelSpec, pixels: Array, progress: Progress) -> Quantised:
    scale = max(1, 196 // spec.num_patches)
    trials = min(TRIAL_PICTURES * scale, len(pixels) // 3)
    pictures = torch.from_numpy(pixels[: trials + CALIBRATION_PICTURES * scale])
    tapped: dict[str, tuple[Tensor, Tensor]] = {}

    def tap(name: str, layer: Linear) -> Product:
        def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = layer.product(x, weight, bias)
            # A layer that only the class token passes costs little, and has too few samples.
            if x.dim() == 3 and x.shape[1] > 2:
                tapped[name] = x, y
            return y

        return product

    weights = assemble(floats, spec.architecture.encoder.depth, tap)

    def watched(batch: Tensor) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensor, Tensor]:
        images = normalise_pixels(batch, spec.preprocessing, torch.float32).clone()
        logits, embeddings = forward(images.requires_grad_(), weights, spec.architecture)
        progress.advance(len(batch))
        return tapped, logits, embeddings

    progress.start("Calibrating int8", len(pictures))
    statistics: dict[str, InputStatistics] = {}
    with torch.no_grad():
        for batch in pictures[trials:].split(PICTURES_AT_ONCE * scale):
            for name, (inputs, _) in watched(batch)[0].items():
                new = InputStatistics.of(inputs)
                statistics[name] = statistics[name] + new if name in statistics else new
    candidates = {
        name: [quantise(linear_named(floats, name), seen, floor) for floor in RANGE_FLOORS]
        for name, seen in statistics.items()
    }

    harms: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(RANGE_FLOORS)))
    generator = torch.Generator().manual_seed(0)
    for batch in pictures[:trials].split(PICTURES_AT_ONCE * scale) if candidates else ():
        with torch.enable_grad():
            seen, logits, embeddings = watched(batch)
            answer = _answer(logits, embeddings, generator)
        gradients = torch.autograd.grad(
            answer, [y for _, y in seen.values()], materialize_grads=True
        )
        with torch.no_grad():
            for (name, (x, y)), gradient in zip(seen.items(), gradients, strict=True):
                errors = ((linear(x, option) - y) * gradient for option in candidates[name])
                harms[name] += torch.stack([error.sum(-1).square().sum() for error in errors])
    layers, harm = {}, {}
    for name, by_floor in harms.items():
        widest_good = int((by_floor <= CLEAR_WIN * by_floor.min()).int().argmax())
        layers[name], harm[name] = candidates[name][widest_good], float(by_floor[widest_good])
    return Quantised(floats, layers, harm)


def _answer(logits: Tensor, embeddings: Tensor, generator: torch.Generator) -> Tensor:
    """One number whose change stands for a change of answer."""
    if logits.shape[1] > 1:
        best_two = logits.topk(2).values
        return (best_two[:, 0] - best_two[:, 1]).sum()
    direction = torch.randn(embeddings.shape, generator=generator)
    return torch.sum(embeddings / embeddings.norm(dim=1, keepdim=True) * direction)
