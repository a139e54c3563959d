"""The float model at work on a few pictures: what each layer reads, writes and bears on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vitcli.model.forward import forward, normalise_pixels
from vitcli.model.layers import convolution
from vitcli.model.weights import Linear, Product, assemble
from vitcli.progress import Progress
from vitcli.spec import ModelSpec
from vitcli.vectors import Array, Tensors

TOKENS_AT_ONCE = 400
RIVALS = 5


class Seen(NamedTuple):
    """Of one layer, each (N, T, features). The gradients are those of the answer."""

    inputs: Tensor
    outputs: Tensor
    input_gradient: Tensor
    output_gradient: Tensor


@dataclass(frozen=True)
class Watcher:
    spec: ModelSpec
    bfloat16: bool
    """For the blocks' products. Ranges and directions need no more."""
    progress: Progress

    def inputs(self, tensors: Tensors, pixels: Array, depth: int) -> Iterator[Tensors]:
        """Of the layers in the first `depth` blocks, batch by batch."""
        for tapped, _ in self._run(tensors, pixels, depth, gradients=False):
            yield {name: x for name, (x, _) in tapped.items()}

    def layers(self, tensors: Tensors, pixels: Array) -> Iterator[dict[str, Seen]]:
        depth, generator = self.spec.architecture.encoder.depth, torch.Generator().manual_seed(0)
        for tapped, answers in self._run(tensors, pixels, depth, gradients=True):
            flat = [tensor for pair in tapped.values() for tensor in pair]
            direction = torch.randn(answers.shape, generator=generator)
            found = iter(
                torch.autograd.grad(answers, flat, direction, materialize_grads=True)
                if flat
                else ()
            )
            yield {
                name: Seen(x.detach(), y.detach(), next(found), next(found))
                for name, (x, y) in tapped.items()
            }

    def _run(
        self, tensors: Tensors, pixels: Array, depth: int, gradients: bool
    ) -> Iterator[tuple[dict[str, tuple[Tensor, Tensor]], Tensor]]:
        tapped: dict[str, tuple[Tensor, Tensor]] = {}

        def tap(name: str, layer: Linear) -> Product:
            multiply = convolution if layer.weight.dtype == torch.float32 else layer.product

            def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                x = x.view_as(x)  # a gradient of its own, where layers share an input
                y = multiply(x, weight, bias)
                # A layer that only the class token passes costs little, and has too few samples.
                if x.dim() == 3 and x.shape[1] > 2:
                    tapped[name] = x, y
                return y

            return product

        dtype = torch.bfloat16 if self.bfloat16 else torch.float32
        lowered = {k: v.to(dtype) if k.startswith("blocks.") else v for k, v in tensors.items()}
        weights = assemble(lowered, self.spec.architecture.encoder.depth, tap)
        weights = replace(weights, blocks=weights.blocks[:depth])
        for batch in torch.from_numpy(pixels).split(
            max(1, TOKENS_AT_ONCE // self.spec.num_patches)
        ):
            images = normalise_pixels(batch, self.spec.preprocessing, torch.float32).clone()
            with torch.set_grad_enabled(gradients):
                outputs = forward(images.requires_grad_(gradients), weights, self.spec.architecture)
                answers = _answers(*outputs)
            yield tapped, answers
            tapped.clear()
            self.progress.advance(len(batch))


def _answers(logits: Tensor, embeddings: Tensor) -> Tensor:
    """Numbers whose change stands for a change of answer."""
    if logits.shape[1] > 1:
        best = logits.topk(min(RIVALS, logits.shape[1])).values
        return (best - best.mean(1, keepdim=True)) / math.sqrt(best.shape[1] - 1)
    return logits if logits.shape[1] else embeddings / embeddings.norm(dim=1, keepdim=True)


def answer_errors(logits: Array, embeddings: Array, better: tuple[Array, Array]) -> float:
    """The mean change of those numbers, along one of the directions that `layers` takes."""
    ours, theirs = (tuple(map(torch.from_numpy, pair)) for pair in ((logits, embeddings), better))
    if logits.shape[1] > 1:
        best = theirs[0].topk(min(RIVALS, logits.shape[1])).indices
        return float((ours[0] - theirs[0]).gather(1, best).std(1).mean())
    return float((_answers(*ours) - _answers(*theirs)).norm(dim=1).mean())
