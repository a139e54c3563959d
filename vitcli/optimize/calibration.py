"""Watching the float model on a few pictures, to quantise each layer and rank its harm."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitcli.engines.engine import Array
from vitcli.model.forward import forward, normalise_pixels
from vitcli.model.layers import linear
from vitcli.model.weights import Linear, Tensors, assemble, linear_named
from vitcli.optimize.quantising import InputStatistics, quantise
from vitcli.progress import Progress
from vitcli.spec import ModelSpec

# Pictures for each purpose, for a model of 196 patches; models with fewer take more.
CALIBRATION_PICTURES, TRIAL_PICTURES = 32, 12
PICTURES_AT_ONCE = 2
RANGE_FLOORS = (0.99, 0.9, 0.5)
# A trial of a few pictures understates clipping, so a narrower range has to win clearly.
CLEAR_WIN = 2.0
HARM_KEPT_PER_LEVEL = 0.3


class _Tap(TorchFunctionMode):
    """Collects the input and output of each linear layer that runs over many tokens."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.names = {id(tensor): name.removesuffix(".weight") for name, tensor in tensors.items()}
        self.seen: dict[str, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        # A layer that only the class token passes costs little, and has too few samples.
        if func is torch.nn.functional.linear and args[0].dim() == 3 and args[0].shape[1] > 2:
            self.seen[self.names[id(args[1])]] = args[0], output
        return output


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
        }


def calibrate(floats: Tensors, spec: ModelSpec, pixels: Array, progress: Progress) -> Quantised:
    scale = max(1, 196 // spec.num_patches)
    trials = min(TRIAL_PICTURES * scale, len(pixels) // 3)
    pictures = torch.from_numpy(pixels[: trials + CALIBRATION_PICTURES * scale])
    weights = assemble(floats, spec.architecture.encoder.depth)

    def watched(batch: Tensor) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensor, Tensor]:
        images = normalise_pixels(batch, spec.preprocessing, torch.float32)
        with _Tap(floats) as tap:
            logits, embeddings = forward(
                images.clone().requires_grad_(), weights, spec.architecture
            )
        progress.advance(len(batch))
        return tap.seen, logits, embeddings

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
